"""Vision towers, each with its projector and with what the front has to know of its processor.

A family names its `Tower`, whose `VisionConfig` tells the front which of transformers' image processors to use, how to
read its output, and what text replaces a placeholder. `core/images.py` defines *picture* and *image*.

- Only the template's own placeholders count (`PictureMarks`), so text that spells a placeholder is no image.
- Limits come before decoding: `PictureLoader` checks them from the files' headers. `HostRules` runs inside the one
  resolution that a connection makes, at each redirect too.
- An image is part of the record. `PictureProcessor` resizes a picture and hashes it. Its values stay a byte each, with
  a table of what normalization makes of them. The hash joins the key of the block in which the image begins, so the
  cache, the take-over and the hand-over know nothing more of images.
- Encoding is part of a step. A chunk names the images that it has tokens of, and `ImageRunner` encodes those whose
  features it lacks. So cached tokens cost no encoding, and running out of memory is undone like any step. A step admits
  no more sequences once its images, counted whole, exceed its budget.
- Each image is encoded alone, with PyTorch's GEMMs and attention, so its bits do not depend on the batch. A step with
  an image's tokens takes no CUDA graph.
- M-RoPE is a shift on the host. After an image, a token's position lags its place in the sequence by a constant, which
  `InputBuilder` adds. Only an image's own tokens need rows and columns, so decodes take the same graphs as text.
- Where an image's tokens see each other in both directions, their KV depends on later tokens. The hash covers those, so
  a sequence may resume within an image, but no chunk ends within one (`ImageSequence`). Such a chunk may overrun the
  step's budget, and a window's policy leaves room for it. The causal kernel runs as always, and `attend_within_images`
  then overwrites the image's rows.
"""
