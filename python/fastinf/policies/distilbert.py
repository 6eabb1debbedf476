from fastinf.model.spec import ModelSpec
from fastinf.policies.base import Policy


class DistilBert(Policy):
    family = "DistilBERT"
    backbone = "DistilBertModel"
    encoder = True

    words = "embeddings.word_embeddings"
    positions = "embeddings.position_embeddings"
    embedding_norm = "embeddings.LayerNorm"
    layers = "transformer.layer"

    qkv = ("attention.q_lin", "attention.k_lin", "attention.v_lin")
    attention_out = "attention.out_lin"
    attention_norm = "sa_layer_norm"
    mlp_in = ("ffn.lin1",)
    mlp_out = "ffn.lin2"
    mlp_norm = "output_layer_norm"

    def spec(self) -> ModelSpec:
        config = self.config
        return ModelSpec(
            layers=config.n_layers,
            hidden=config.dim,
            heads=config.n_heads,
            norm="layer",
            norm_eps=1e-12,
            residual="post",
            activation=self.activation("activation"),
            causal=False,
        )
