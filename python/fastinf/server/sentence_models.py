"""Recognises encoders, and puts a loaded one inside the modules of sentence-transformers."""

from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from fastinf.checkpoints import companions, sentences
from fastinf.checkpoints.configs import find_config
from fastinf.checkpoints.files import read_json
from fastinf.checkpoints.formats.huggingface import fetch
from fastinf.checkpoints.sources import open_checkpoint

_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"


def encoder_kind(
    model: str, config_source: str | None, revision: str | None = None, variant: str | None = None
) -> str | None:
    """Returns the class of sentence-transformers that suits a model, or None if it generates."""
    checkpoint = open_checkpoint(model, revision=revision, variant=variant)
    if checkpoint.wrapper:
        return checkpoint.wrapper
    config, _ = find_config(checkpoint, config_source)
    source = None if checkpoint.file else config.name_or_path
    revision = revision if source == checkpoint.repository else None
    if source and fetch(source, _MODULES, revision):
        settings = fetch(source, _SETTINGS, revision)
        return (read_json(settings) if settings else {}).get("model_type", "SentenceTransformer")
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        return "CrossEncoder"
    # An encoder such as BERT has a causal head too, which its checkpoints were not trained for.
    kind = type(config)
    is_decoder = kind in MODEL_FOR_CAUSAL_LM_MAPPING and kind not in MODEL_FOR_MASKED_LM_MAPPING
    generates = is_decoder or architecture.endswith("ForConditionalGeneration")
    return None if generates else "SentenceTransformer"


def with_modules(kind: str, model: Any, tokenizer: str | None) -> Any:
    """Returns the model inside its checkpoint's modules, or inside the library's default ones.

    `tokenizer` is a folder or a hub name, for a checkpoint that has no modules.
    """
    is_wrapped = sentences.class_name(model)
    folder = None if is_wrapped else companions.origin_of(model)
    has_modules = folder is not None and (folder / _MODULES).is_file()
    if tokenizer and (is_wrapped or has_modules):
        raise ValueError("the model's own modules load its tokenizer: leave out --tokenizer")
    if is_wrapped:
        return model
    transformer = model if kind == "CrossEncoder" else model.base_model
    if folder and has_modules:
        return sentences.assemble(kind, folder, transformer)
    if not (tokenizer or (folder and companions.load_tokenizer(model))):
        raise ValueError("the checkpoint has no tokenizer: name one with --tokenizer")
    return _with_default_modules(kind, transformer, tokenizer or str(folder))


def _with_default_modules(kind: str, model: Any, tokenizer: str) -> Any:
    """A classifier gives its own logit, and any other encoder the mean of its tokens."""
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    # The library has no argument for a model that is loaded already.
    class Loaded(Transformer):
        def _load_config(self, *args: Any, **kwargs: Any) -> Any:
            return model.config, False

        def _load_model(self, *args: Any, **kwargs: Any) -> Any:
            return model

    options: dict[str, Any] = {"device": str(model.device), "local_files_only": True}
    if kind == "CrossEncoder":
        classifier = Loaded(tokenizer, transformer_task="sequence-classification")
        return CrossEncoder(modules=[classifier], **options)
    encoder = Loaded(tokenizer)
    pooling = Pooling(encoder.get_embedding_dimension(), "mean")
    return SentenceTransformer(modules=[encoder, pooling], **options)
