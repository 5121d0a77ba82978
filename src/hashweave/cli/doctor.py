import platform

import typer

import hashweave as hw


def _devices() -> dict[str, str]:
    import torch

    gpus = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    apple = {"mps": "Apple GPU"} if torch.backends.mps.is_available() else {}
    return {"cpu": platform.machine()} | gpus | apple


def _self_test(device: str) -> None:
    """Raises unless a forward and a backward on `device` agree with the reference on the CPU."""
    import torch

    weight = torch.randn(1000)
    ids = torch.arange(-20, 20).view(8, 5)
    results = []
    for place, name in ((device, "auto"), ("cpu", "reference")):
        leaf = weight.to(place).detach().requires_grad_()
        with hw.backend(name):
            output = hw.functional.embedding_bag(ids.to(place), leaf, 16, scheme=hw.schemes.Robe(seed=0))
        results.append((output, *torch.autograd.grad(output.square().sum(), leaf)))
    torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-4)


def doctor() -> None:
    """Show which backend runs on each device and why, and test it."""
    import torch

    from hashweave import backends
    from hashweave.resources import limit_threads

    limit_threads()
    print(f"hashweave {hw.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    failed = False
    for device, hardware in _devices().items():
        choice = backends.choose(torch.device(device).type)
        print(f"{device} ({hardware}): {choice.name} backend. {choice.reason}")
        try:
            _self_test(device)
            print("  self-test passed: the output and the gradient match the reference")
        except Exception as error:  # whatever a compiler raises is the diagnosis
            print(f"  self-test FAILED: {type(error).__name__}: {error}")
            failed = True
    if not torch.cuda.device_count():
        print("cuda: none.", "No GPU is visible" if torch.version.cuda else "This build of torch has no CUDA")
    raise typer.Exit(int(failed))
