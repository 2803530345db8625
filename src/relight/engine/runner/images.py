"""A step's images: which to encode, where their features are kept, and which tokens take them."""

import dataclasses

import msgspec
import numpy as np
import torch
from torch import Tensor

from relight.core.images import Image
from relight.engine.copies import upload, upload_bytes
from relight.engine.step import Chunk
from relight.models.base import AttentionInput, CausalLM, ImageInput, ModelInput
from relight.models.vision.base import Pixels
from relight.ops.layout import ImageRun

SPARE_TOKENS = 8192  # whose features are kept beside the largest image's
MADE_UP_KEYS = 256  # see `Pixels.max_keys`


class Piece(msgspec.Struct, array_like=True):
    """Consecutive tokens of one image."""

    offset: int  # at which the image begins among the kept features
    first: int  # among the image's tokens
    count: int
    image: Image | None  # if it has to be encoded first


class ImagePlan(msgspec.Struct, array_like=True):
    """What every rank needs of a step's images."""

    pieces: list[Piece]
    tokens: np.ndarray  # the indices in the step of the pieces' tokens
    cells: np.ndarray  # [the step's tokens, 3], flattened: M-RoPE's time, row and column within an image; 0 for text
    runs: list[ImageRun]


class FeatureRing:
    """Rank 0's index of the features that the ranks keep. New images overwrite the oldest.

    A miss only costs the encoding again, which gives the same bits. So nothing is held, and the scheduler knows nothing
    of it. Only sequences with the same salt share features, as with blocks.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._starts: dict[tuple[bytes, bytes], int] = {}  # the oldest first; they count on as the ring goes round
        self._end = 0

    def place(self, salt: bytes, image: Image) -> tuple[int, bool]:
        """Return the row at which an image's features begin, and whether they have yet to be written there."""
        start = self._starts.get((salt, image.hash))
        if start is not None:
            return start % self._capacity, False
        if (room := self._capacity - self._end % self._capacity) < image.num_tokens:
            self._end += room
        start = self._starts[salt, image.hash] = self._end
        self._end += image.num_tokens
        while self._starts[oldest := next(iter(self._starts))] < self._end - self._capacity:
            del self._starts[oldest]
        return start % self._capacity, True

    def clear(self) -> None:
        self._starts.clear()


class ImageRunner:
    """Rank 0 plans, and every rank follows the plan. So an image's bytes go to the others only to be encoded."""

    def __init__(self, model: CausalLM, device: torch.device) -> None:
        vision, hidden_size = model.spec.vision, model.spec.hidden_size
        assert vision
        self._model, self._vision, self._device = model, vision, device
        capacity = vision.max_image_tokens + SPARE_TOKENS
        self.ring = FeatureRing(capacity)
        width = (1 + vision.num_deep_layers) * hidden_size if model.tower else 0
        self._features = torch.empty(capacity, width, dtype=model.dtype, device=device)
        self._axes = torch.tensor(vision.mrope_axes, dtype=torch.int64, device=device)

    def plan(self, chunks: list[Chunk], ends: list[int]) -> ImagePlan | None:
        """Plan a step's images, if it computes tokens of any. `ends` says where each chunk's tokens end in the step."""
        if not any(chunk.images and chunk.images.spans for chunk in chunks):
            return None
        pieces, tokens, runs, cells = [], [], [], np.zeros((ends[-1], 3), np.int32)
        for chunk, chunk_end in zip(chunks, ends, strict=True):
            if not chunk.images:
                continue
            for span in chunk.images.spans:
                start, end, image = max(span.start, chunk.start), min(span.end, chunk.end), span.image
                offset, is_new = self.ring.place(chunk.images.salt, image)
                pieces.append(Piece(offset, start - span.start, end - start, image if is_new else None))
                positions, to_step = np.arange(start, end), chunk_end - chunk.end
                tokens.append(positions + to_step)
                cells[tokens[-1], 1], cells[tokens[-1], 2] = np.divmod(positions - span.start, image.columns)
                runs.append(ImageRun(chunk.row, span.start, span.end, start, start + to_step))
        return ImagePlan(pieces, np.concatenate(tokens), cells.ravel(), runs)

    def add_to(self, inputs: ModelInput, plan: ImagePlan) -> ModelInput:
        """Queue the encoding of a step's new images, and return the step's input with all of its images."""
        tokens, cells = upload(self._device, plan.tokens, plan.cells)
        offsets = cells.view(-1, 3).index_select(1, self._axes) if self._vision.mrope_axes else None
        features = self._gather(plan).split(self._model.spec.hidden_size, 1) if self._model.tower else ()
        attention = dict(inputs.attention)
        for number in attention.keys() & self._vision.bidirectional_layers:
            layer = attention[number]
            assert isinstance(layer, AttentionInput)
            attention[number] = dataclasses.replace(layer, image_runs=plan.runs)
        return dataclasses.replace(inputs, attention=attention, images=ImageInput(tokens.long(), features, offsets))

    def _gather(self, plan: ImagePlan) -> Tensor:
        """Return the features of the pieces' tokens. Each is copied before a later image can overwrite it."""
        gathered = self._features.new_empty(len(plan.tokens), self._features.shape[1])
        for piece, target in zip(plan.pieces, gathered.split([each.count for each in plan.pieces]), strict=True):
            kept = self._features[piece.offset :]
            if piece.image:
                features = self._encode(piece.image)
                kept[: len(features)] = features
            target.copy_(kept[piece.first : piece.first + piece.count])
        return gathered

    def _encode(self, image: Image) -> Tensor:
        tower = self._model.tower
        assert tower
        [levels] = upload(self._device, np.frombuffer(image.levels, np.float32))
        if image.pixels:
            values, max_keys = upload_bytes(self._device, image.pixels), None
        else:
            num_values = tower.count_values(image.num_tokens)
            values, max_keys = torch.zeros(num_values, dtype=torch.uint8, device=self._device), MADE_UP_KEYS
        features: Tensor = tower(Pixels(values, levels.view(3, -1), image.rows, image.columns, max_keys))
        return features
