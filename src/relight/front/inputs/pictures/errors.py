"""The error of one picture."""


class PictureError(Exception):
    """A picture cannot be used. The message is a predicate, such as "is damaged", before which its name is put."""

    def __init__(self, predicate: str, source: object = None) -> None:
        super().__init__(predicate)
        self.source = source  # its URL, where several are fetched together
