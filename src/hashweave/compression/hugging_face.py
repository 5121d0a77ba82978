"""Saves a compressed model through Hugging Face's `save_pretrained`, and loads it again.

The folder holds each memory once, and its config lists each memory's layers. transformers would build the
uncompressed model from it and draw the missing matrices anew, so two things make that fail: the config names
no valid weights file, and each replaced matrix has a placeholder of another shape.
"""

import contextlib
import functools
import inspect
import json
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hashweave.compression.choose import Holder, Weight
from hashweave.compression.coded_layers import build_coded_layers, saved_scheme
from hashweave.compression.layers import Compressed, placeholder
from hashweave.compression.meta import adopt
from hashweave.compression.replace import build_layers, install
from hashweave.memory import Memory
from hashweave.nn.addressing_state import holds_codes

_FORMAT = 1
# transformers quotes this in its error, and drops it from a config that it saves.
_NO_WEIGHTS_FILE = "none, since the model is compressed. Load it with hashweave.from_pretrained(folder)"


def _names_by_memory(model: nn.Module) -> list[list[str]]:
    """The compressed layers of each memory. A module that has several names stands under each."""
    names: dict[Memory, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Compressed):
            names.setdefault(module.memory, []).append(name)
    return list(names.values())


def _has_codes(state: dict[str, Tensor], name: str) -> bool:
    return holds_codes(state[f"{name}._extra_state"])


def _stored_state(state: dict[str, Tensor], memories: list[list[str]]) -> dict[str, Tensor]:
    stored = dict(state)
    for first, *others in memories:
        stored[f"{first}.weight"] = placeholder(has_memory=True)
        for name in others:
            stored.pop(f"{name}.memory.weight", None)
            if f"{name}._extra_state" in state and _has_codes(state, name):
                del stored[f"{name}._extra_state"]
            stored[f"{name}.weight"] = placeholder(has_memory=False)
    return stored


def _save(original: Any, call: inspect.BoundArguments, memories: list[list[str]]) -> Any:
    model, folder = call.args[:2]
    state = call.arguments.get("state_dict")
    call.arguments["state_dict"] = _stored_state(model.state_dict() if state is None else state, memories)
    if "save_original_format" in call.signature.parameters:
        call.arguments["save_original_format"] = False  # only transformers' own loader undoes its renaming
    ignored = model._keys_to_ignore_on_save
    try:
        # Only for now, since another model may share the config.
        model.config.hashweave = {"format": _FORMAT, "memories": memories}
        model._keys_to_ignore_on_save = None
        result = original(*call.args, **call.kwargs)
    finally:
        del model.config.hashweave
        model._keys_to_ignore_on_save = ignored
    writes = getattr(model, "should_save_on_this_rank", bool)(call.arguments.get("is_main_process", True))
    path = Path(folder, "config.json")
    if writes and path.is_file():
        config = json.loads(path.read_text(encoding="utf-8")) | {"transformers_weights": _NO_WEIGHTS_FILE}
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    return result


def extend_save_pretrained() -> None:
    """Wrap `save_pretrained` on the base class, since `compress` may have seen only part of a model."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or hasattr(base.save_pretrained, "saves_compressed_models"):
        return
    original = base.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Any, *arguments: Any, **settings: Any) -> Any:
        memories = _names_by_memory(self)
        if not memories or getattr(self, "_hf_peft_config_loaded", False):
            return original(self, *arguments, **settings)
        return _save(original, inspect.signature(original).bind(self, *arguments, **settings), memories)

    vars(save_pretrained)["saves_compressed_models"] = True
    base.save_pretrained = save_pretrained


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Put new parameters on the meta device. Buffers stay real, since the folder may lack them."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: Tensor) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _read_state(folder: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    index = folder / "model.safetensors.index.json"
    files = {"model.safetensors"}
    if index.is_file() and not (folder / "model.safetensors").is_file():
        files = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
    return {name: tensor for file in files for name, tensor in load_file(folder / file).items()}


def _install_layers(model: nn.Module, names: list[str], state: dict[str, Tensor]) -> None:
    """Replace the named layers by hashed ones. Their schemes and scales come later, with the state."""
    values = state[f"{names[0]}.memory.weight"]
    memory = Memory(numel=values.numel(), dtype=values.dtype, device="meta")
    codes = saved_scheme(state[f"{names[0]}._extra_state"]) if _has_codes(state, names[0]) else None
    for name in names:
        path, _, last = name.rpartition(".")
        parent = model.get_submodule(path)
        if isinstance(getattr(parent, last, None), Compressed):
            continue
        if last == "in_proj" and isinstance(parent, nn.MultiheadAttention):
            holder = Holder(path, parent, "in_proj_weight")
        else:
            holder = Holder(name, parent.get_submodule(last), "weight")
        weight = Weight(getattr(holder.module, holder.attribute), [holder])
        layers = (
            build_layers(weight, memory, 1.0) if codes is None else build_coded_layers(weight, memory, codes)
        )
        install(holder, layers[0])


def _load_state(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Load the state into a meta model. A tied parameter is stored under one name, and stays tied."""
    named = dict(model.named_parameters(remove_duplicate=False))
    stored = {parameter: state[name] for name, parameter in named.items() if name in state}
    # Copies, since the file may be mapped, and a later save would overwrite it.
    adopt(
        model,
        {old: nn.Parameter(values.clone(), old.requires_grad) for old, values in stored.items()},
        torch.device("cpu"),
    )
    loaded = {name: model.get_parameter(name) for name, old in named.items() if old in stored}
    if any(old.shape != values.shape for old, values in stored.items()):
        raise ValueError("the folder's weights have other shapes than its config gives this model")
    model.load_state_dict(state | loaded)


def from_pretrained(folder: str | os.PathLike[str], model_class: Any = None, **settings: Any) -> Any:
    """Load a compressed or quantised model that Hugging Face's `save_pretrained` or `Trainer` saved.

    The uncompressed matrices are never initialised.

    Args:
        folder: A local folder, such as a checkpoint of a `Trainer`.
        model_class: A model's class, or an Auto class. By default the saved one, if transformers has it.
        **settings: For the class's `from_config`, such as `attn_implementation`.

    Returns:
        The model, on the CPU and in eval mode.

    Raises:
        ValueError: If the folder holds no compressed model, or one of another class.

    Examples:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_positions=8, n_embd=8, n_layer=1, n_head=1)).eval()
        >>> report = hw.compress(model, "50kB")
        >>> model.save_pretrained("small")
        >>> loaded = hw.from_pretrained("small")
        >>> ids = torch.tensor([[1, 2, 3]])
        >>> torch.allclose(loaded(ids).last_hidden_state, model(ids).last_hidden_state)
        True
    """
    import transformers

    folder = Path(folder)
    saved = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if "hashweave" not in saved:
        raise ValueError(f"{folder} holds no compressed model: load it with transformers' from_pretrained")
    if saved["hashweave"].get("format") != _FORMAT:
        raise ValueError(f"{folder} comes from a newer hashweave")
    architecture = saved["architectures"][0]
    model_class = model_class or getattr(transformers, architecture, None)
    if model_class is None:
        raise ValueError(f"transformers has no {architecture}: pass that class as model_class")
    config_class = getattr(model_class, "config_class", None) or transformers.AutoConfig
    config = config_class.from_pretrained(folder)
    for name in ("hashweave", "transformers_weights"):
        vars(config).pop(name, None)
    with _parameters_on_meta():
        model = (getattr(model_class, "from_config", None) or model_class._from_config)(config, **settings)
    if type(model).__name__ != architecture:
        raise ValueError(f"{folder} holds a {architecture}, and not a {type(model).__name__}")

    state = _read_state(folder)
    for names in saved["hashweave"]["memories"]:
        _install_layers(model, names, state)
    _load_state(model, state)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    extend_save_pretrained()
    return model.eval()
