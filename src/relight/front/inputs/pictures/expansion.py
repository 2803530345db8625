"""Puts each picture's tokens in the place of its placeholder, and finds where the images then lie."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

from relight.core.errors import InvalidRequestError
from relight.core.images import ImageSpan, Picture, VisionSpec, find_spans
from relight.front.inputs.pictures.loader import PictureLoader, Process
from relight.text.tokenizer import Tokenizer

NO_TOKEN = -1


class Vision(NamedTuple):
    """All that the front needs for a model that takes images."""

    spec: VisionSpec
    loader: PictureLoader
    process: Process
    tokenizer: Tokenizer

    @property
    def placeholder(self) -> str:
        return self.tokenizer.token_name(self.spec.placeholder)

    def load(self, param: str, sources: Sequence[object], salt: bytes) -> Generator[Picture]:
        return self.loader.load(param, sources, self.process, salt)

    def expand_text(self, pieces: list[str], pictures: list[Picture]) -> str:
        """Return the text to tokenize. As in transformers, a picture's newlines may join those beside it."""
        texts = [picture.text(self.tokenizer.token_name) for picture in pictures]
        return "".join(piece + text for piece, text in zip(pieces, [*texts, ""], strict=True))

    def spans_of_text(self, ids: list[int], pieces: list[str], pictures: list[Picture]) -> tuple[ImageSpan, ...]:
        """Find the spans in the tokens of an expanded text. An image token that a piece spells is in none of them."""
        token, name = self.spec.image_token, self.tokenizer.token_name(self.spec.image_token)
        is_spelled: list[bool] = []
        for piece, num_tokens in zip(pieces, [*map(count_tokens, pictures), 0], strict=True):
            is_spelled += [True] * piece.count(name) + [False] * num_tokens
        spelled = iter(is_spelled)
        return self.spans([NO_TOKEN if each == token and next(spelled, False) else each for each in ids], pictures)

    def expand_ids(self, param: str, ids: list[int], pictures: list[Picture]) -> list[int]:
        """Expand the placeholders of a prompt that came as ids. It may have its images' tokens already."""
        if ids.count(self.spec.image_token) == sum(map(count_tokens, pictures)) > len(pictures):
            return ids
        self.check_count(param, ids.count(self.spec.placeholder), len(pictures))
        texts = (picture.text(self.tokenizer.token_name) for picture in pictures)
        expanded: list[int] = []
        for token in ids:
            is_picture = token == self.spec.placeholder
            expanded += self.tokenizer.encode(next(texts), add_special_tokens=False) if is_picture else [token]
        return expanded

    def check_count(self, param: str, num_placeholders: int, num_pictures: int) -> None:
        if num_placeholders != num_pictures:
            raise InvalidRequestError(
                f"{param} has {num_pictures} images, and the prompt must have {self.placeholder} once for each, "
                f"but has it {num_placeholders} times",
                param,
            )

    def spans(self, ids: list[int], pictures: list[Picture]) -> tuple[ImageSpan, ...]:
        return find_spans(ids, [image for picture in pictures for image in picture.images], self.spec.image_token)


def count_tokens(picture: Picture) -> int:
    """Count the tokens in a picture's spans."""
    return sum(image.num_tokens for image in picture.images)
