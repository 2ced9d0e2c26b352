"""A tokenizer for the tiny checkpoints that needs no download, and grammars to go with it."""

from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END, MARKER, EOS = 0, 1, 2  # The tiny checkpoints end on the last.
# After its "x", this makes llguidance build more of an automaton than it allows itself for one token.
TOO_COMPLEX = "x(.*[a-m].{0,99}){99}"


@cache
def tiny_tokenizer() -> Tokenizer:
    """It has fewer tokens than the tiny models, as real ones do."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=950,
        special_tokens=["<end>", "<marker>", "<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([(Path(__file__).parents[1] / "LICENSE").read_text()], trainer)
    return tokenizer
