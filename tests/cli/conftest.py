import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from fastinf.cli.main import app

WORDS = ["[bold]", "\x1b[2Jred", "user", "assistant", *(f"w{index}" for index in range(28))]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
TEXT = {**SIZES, "vocab_size": len(WORDS), "max_position_embeddings": 40}
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Tiny checkpoints by kind. The decoder has no end token."""
    torch.manual_seed(0)
    tiny = {
        "decoder": transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**TEXT, bos_token_id=None, eos_token_id=None)
        ),
        "encoder": transformers.BertModel(transformers.BertConfig(**TEXT)),
        "vision": transformers.ViTModel(transformers.ViTConfig(**SIZES, image_size=32)),
        "unsupported": transformers.MambaForCausalLM(
            transformers.MambaConfig(vocab_size=len(WORDS), hidden_size=8, num_hidden_layers=1)
        ),
    }
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)
    root = tmp_path_factory.mktemp("[red]checkpoints")
    for kind, model in tiny.items():
        model.save_pretrained(root / kind)
        tokenizer.save_pretrained(root / kind)

    # The decoder again: with room for a conversation, and with no chat template.
    tiny["decoder"].config.max_position_embeddings = 96
    for kind, template in (("chat", TEMPLATE), ("base", None)):
        tokenizer.chat_template = template
        tiny["decoder"].save_pretrained(root / kind)
        tokenizer.save_pretrained(root / kind)
    return {folder.name: str(folder) for folder in root.iterdir()}


@pytest.fixture
def command(folders):
    """Runs `fastinf NAME MODEL OPTIONS...` on the checkpoint of a kind."""

    def run(name, kind, *options, stdin=None):
        arguments = [name, folders.get(kind, kind), *map(str, options)]
        if torch.cuda.is_available() and {"--device", "--dtype"}.isdisjoint(arguments):
            arguments += ["--dtype", "float32"]  # in which the answers are exactly stock's
        return CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)

    return run
