"""Every private name of torch or Triton that hashweave uses, so that a new release cannot break the import.

Names are looked up once. Where one is missing, a public and slower way takes its place. Where there is no
such way, the one feature that needs the name raises when it is used.
"""

# ruff: noqa: F401
from hashweave._compat.autograd import (
    CAN_DEFER_TO_END_OF_BACKWARD,
    at_end_of_backward,
    autograd_is_compiled,
    backward_id,
    bare_apply,
    can_defer_now,
    enclosing_checkpoints,
    gradient_hooks,
    is_recomputing,
    may_be_checkpointed,
    recomputed_checkpoint,
    set_node_priority,
    will_execute,
)
from hashweave._compat.distributed import (
    caller_variables,
    hide_from_fsdp,
    ignored_names,
    is_fsdp_managed,
    is_joining,
    rebuild_reducer,
    reduced_parameters,
    running_ddp,
    running_fsdp_root,
    running_fully_shard,
    store_of,
)
from hashweave._compat.modes import (
    CAN_SEE_DISPATCH_MODES,
    DispatchMode,
    add_inductor_rewrite,
    are_transforms_active,
    below_autograd,
    is_deterministic,
    is_exporting,
    is_forward_ad_active,
    is_inductor_loaded,
    is_traced,
    is_watched,
    never_compiled,
    outside_transforms,
    tensor_guard,
)
from hashweave._compat.modules import (
    CAN_SKIP_STEP_WRAPPER,
    child_of,
    convert_tensors,
    extend_functional_call,
    mark_as_stepped,
    may_have_hooks,
    may_have_scaled,
    may_have_step_hooks,
    parameter_of,
    replace_tensor,
    with_step_hooks,
)
from hashweave._compat.names import unsupported
from hashweave._compat.tensors import (
    CAN_SUBCLASS_COO,
    CAN_WRAP_TENSORS,
    COO_VALUES,
    SHALLOW_COPY_CHECK,
    UNSAFE_VIEW,
    addmm_relu,
    assert_on_device,
    coo_parts,
    current_stream_key,
    disabled_torch_function,
    foreach_add_,
    foreach_lerp_,
    has_storage,
    is_mutating,
    is_zero_tensor,
    make_subclass,
    make_wrapper_subclass,
    tree_leaves,
    tree_map_only,
    triton_specializer,
    unsafe_view,
    version_of,
    watch_initializers,
    without_subclass_overrides,
    written_arguments,
)
