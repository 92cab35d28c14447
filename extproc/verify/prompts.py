"""Prompts that nobody has sent before."""

import random
import secrets
from dataclasses import dataclass

# Each is one token in common tokenizers, so that prompts of equal length cost the same.
_WORDS = """air animal answer area bank bird boat body book box car case child city class color country day door earth
    end eye face fact family farm field fire fish food form friend game garden ground group hand head heart home horse
    hour house idea island job key king land letter life light line list map market money month moon morning mountain
    music name night number ocean order page paper park people picture place plan plant point power question rain
    river road rock room school sea ship side song sound space star story street sun table team time town tree voice
    wall water week wind window wood word work world year""".split()  # noqa: SIM905
_OPENING_WORDS = 6

shuffler = random.SystemRandom()


@dataclass(frozen=True)
class Prompts:
    words: int

    def fresh(self) -> str:
        return " ".join(shuffler.choices(_WORDS, k=self.words))

    def sibling(self, prompt: str) -> str:
        """A prompt that nobody sent, which opens like `prompt`. What a chat template's opening earns, both earn."""
        return " ".join(prompt.split()[:_OPENING_WORDS] + shuffler.choices(_WORDS, k=self.words - _OPENING_WORDS))


def nonce() -> str:
    return secrets.token_hex(12)
