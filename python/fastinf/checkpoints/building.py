"""Chooses a checkpoint's model class, and builds it: on the meta device, or by transformers."""

import copy
import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel, modeling_utils
from transformers.models.auto import modeling_auto
from transformers.models.auto.auto_factory import _get_model_class
from transformers.quantizers import AutoHfQuantizer

from fastinf.checkpoints import limits
from fastinf.checkpoints.dtypes import keep_in_float32
from fastinf.checkpoints.files import first_bytes, read_json
from fastinf.checkpoints.lazy import Checkpoint, Pretrained
from fastinf.checkpoints.loader import missing_weights
from fastinf.errors import warn
from fastinf.kernels.launch import DTYPES

# The mapping of the Auto class for each `task_type` of PEFT.
_ADAPTER_TASKS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}


def model_class(checkpoint: Checkpoint, config: Any, *, causal: bool) -> Any:
    """Returns the class for the checkpoint's task, or with `causal` one that can generate."""
    kind, decoders = type(config), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    # Encoders such as BERT have a causal head too, which their checkpoints were not trained for.
    is_decoder = kind in decoders and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    with limits.reading(f"the config of {checkpoint.name}"):
        for found in _named_classes(checkpoint, config):
            if not (causal and is_decoder) or found.can_generate():
                return found
        return _get_model_class(config, decoders if is_decoder else transformers.MODEL_MAPPING)


def _named_classes(checkpoint: Checkpoint, config: Any) -> Iterator[Any]:
    """Yields the classes for an adapter's task, and then for the config's `architectures`."""
    if checkpoint.pretrained and (adapter := checkpoint.pretrained.adapter):
        task = str(read_json(adapter).get("task_type"))
        yield from _classes_in(_ADAPTER_TASKS.get(task), config)
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if not (isinstance(named, type) and issubclass(named, PreTrainedModel)):
            continue
        if named.config_class is type(config):
            yield named
            continue
        # A class of another family, such as Mistral's in a Ministral config, tells only the task.
        for title, names in vars(modeling_auto).items():
            if fnmatch(title, "MODEL_*MAPPING_NAMES") and name in names.values():
                yield from _classes_in(title.removesuffix("_NAMES"), config)


def _classes_in(title: str | None, config: Any) -> list[Any]:
    mapping = getattr(modeling_auto, title or "", ())
    return [_get_model_class(config, mapping)] if type(config) in mapping else []


def from_pretrained(
    checkpoint: Checkpoint, cls: Any, config: Any, dtype: torch.dtype | None
) -> PreTrainedModel | None:
    """Loads with transformers, or returns None if that fails or would leave weights random.

    fastinf's reader then takes over. It reads some files that transformers cannot, such as wrapped
    state dicts, and says what is wrong with the others.
    """
    if (source := checkpoint.pretrained) is None:
        return None
    options = {"dtype": dtype or "auto", "revision": source.revision, "variant": source.variant}
    scheme = getattr(config, "quantization_config", None)
    if checkpoint.refusal and scheme and not AutoHfQuantizer.supports_quant_method(scheme):
        # transformers would go on, and take the codes for weights.
        raise ValueError(f"{checkpoint.name} cannot be loaded: {checkpoint.refusal}")
    if source.adapter or scheme:  # beyond fastinf's reader
        try:
            return cls.from_pretrained(source.name, config=config, **options)
        except Exception as error:
            if not checkpoint.refusal:
                raise
            raise ValueError(
                f"{checkpoint.name} cannot be loaded: {checkpoint.refusal}, and transformers "
                f"says: {error}"
            ) from error
    try:
        if _lacks_weights(checkpoint, source, _on_meta(cls, config, torch.float32)):
            return None
        model, report = cls.from_pretrained(
            source.name, config=config, output_loading_info=True, **options
        )
    except (MemoryError, Warning):
        raise
    except Exception:
        return None
    return None if report["missing_keys"] else model


def _lacks_weights(checkpoint: Checkpoint, source: Pretrained, model: Any) -> bool:
    """Whether weights are plainly missing. transformers would allocate them all to find out."""
    for path in source.files:
        first_bytes(path)
    if model.num_parameters() > sum(path.stat().st_size for path in source.files):
        return True
    backbone = {id(weight) for weight in model.base_model.parameters()}
    with suppress(ValueError):  # fastinf's reader cannot tell
        if any(id(weight) not in backbone for weight in model.parameters()):
            return _without_absent_parts(checkpoint, model) is not model
    return False


def build_on_meta(
    checkpoint: Checkpoint, cls: Any, config: Any, dtype: torch.dtype | None, *, causal: bool
) -> PreTrainedModel:
    """Builds the model on the meta device, without any head or pooler that has no weights."""
    if checkpoint.encoding and hasattr(config, "quantization_config"):
        config = copy.deepcopy(config)
        del config.quantization_config  # the weights will be in fastinf's own encodings
    if getattr(config, "quantization_config", None):
        raise ValueError(
            f"{checkpoint.name} is quantised by another tool, so fastinf cannot quantise or shard "
            f"it ({checkpoint.refusal}): load it as it is, or load the float checkpoint with "
            "quantize="
        )
    dtype = dtype or (config.dtype if isinstance(config.dtype, torch.dtype) else None)
    dtype = dtype or _pretrained_dtype(checkpoint.pretrained, config)
    with limits.reading(f"the config of {checkpoint.name}"):
        model = _on_meta(cls, config, dtype or torch.float32)
    with limits.reading(checkpoint.name):
        if dtype is None and (stored := _commonest_dtype(checkpoint, model)) != torch.float32:
            model = _on_meta(cls, config, stored)
        found = model if causal else _without_absent_parts(checkpoint, model)
    if found is not model:
        pooler = " with no pooler" if getattr(found, "pooler", True) is None else ""
        warn(
            f"{checkpoint.name} has no {missing_weights(checkpoint, model)[0]} for a "
            f"{cls.__name__}, so it loads as a {type(found).__name__}{pooler}"
        )
    return found


def _without_absent_parts(checkpoint: Checkpoint, model: Any) -> Any:
    """Returns the bare backbone if only that has all its weights, as with stale `architectures`."""
    config = model.config
    if type(config) not in transformers.MODEL_MAPPING:
        return model
    base = _get_model_class(config, transformers.MODEL_MAPPING)
    choices: list[dict[str, bool]] = [{}]
    if "add_pooling_layer" in inspect.signature(base.__init__).parameters:
        choices.append({"add_pooling_layer": False})
    if base is type(model):
        del choices[0]
    elif not checkpoint.pretrained:
        return model
    for options in choices if choices and missing_weights(checkpoint, model) else ():
        smaller = _on_meta(base, config, model.dtype, **options)
        if not missing_weights(checkpoint, smaller):
            return smaller
    return model


def _on_meta(cls: Any, config: Any, dtype: torch.dtype, **options: bool) -> Any:
    with torch.device("meta"):
        model = cls._from_config(copy.deepcopy(config), dtype=dtype, **options)
    keep_in_float32(model, dtype)
    # Computed buffers are not in the checkpoint, so nothing else bounds their size.
    size = sum(buffer.nbytes for _, buffer in model.named_non_persistent_buffers())
    if size > limits.BUFFER_BYTES:
        raise ValueError(f"its buffers take {size} bytes, and the limit is {limits.BUFFER_BYTES}")
    return model


def _pretrained_dtype(source: Pretrained | None, config: Any) -> torch.dtype | None:
    """Returns the dtype that `from_pretrained` takes "auto" for, if it can read the first file."""
    if source:
        with suppress(Exception):
            files = [str(path) for path in source.files]
            twin = copy.deepcopy(config)
            _, dtype = modeling_utils._get_dtype("auto", files, twin, None, None, weights_only=True)
            return dtype if dtype in DTYPES else None
    return None


def _commonest_dtype(checkpoint: Checkpoint, model: PreTrainedModel) -> torch.dtype:
    counts = Counter({torch.float32: 0})
    for tensor in checkpoint.tensors(model).values():
        if tensor.meta.dtype in DTYPES and not tensor.encoding:
            counts[tensor.meta.dtype] += tensor.meta.numel()
    return counts.most_common(1)[0][0]
