"""Picture files as people have them, bad ones, and a web server on loopback that has some."""

import base64
import contextlib
import io
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

from tests.support.vision import draw

ORIENTATION, RESOLUTION = 0x0112, 0x011A


def encoded(picture, format="PNG", **settings):
    picture.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def data_url(content, media_type="image/png"):
    content = content if isinstance(content, bytes) else encoded(content)
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url if isinstance(url, str) else data_url(url)}}


def text_part(text):
    return {"type": "text", "text": text}


def anthropic_image(picture):
    data = base64.b64encode(encoded(picture)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def raw_png(width, height, depth, colour_type, rows, *chunks):
    """Write a PNG that Pillow cannot, from the bytes of its rows."""
    packer = zlib.compressobj(1)
    data = b"".join(packer.compress(b"\0" + row) for row in rows) + packer.flush()
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + png_chunk(b"IDAT", data) + png_chunk(b"IEND", b"")


def blank_png(width, height):
    """A whole and valid file, with a bit for each pixel."""
    return raw_png(width, height, 1, 0, [bytes((width + 7) // 8)] * height)


def files_of_people():
    """Return, by its kind, a file and the upright RGB pixels that a viewer shows for it on white."""
    picture, other = draw(45, 30), draw(45, 30, 1)
    pixels, gray = np.asarray(picture), np.asarray(picture)[..., 0]
    is_hole = (np.indices(gray.shape).sum(0) % 7 == 0)[..., None]
    files = {}

    lossy = np.asarray(Image.open(io.BytesIO(encoded(picture, "JPEG"))))
    mirrored = lossy[:, ::-1]
    uprights = [lossy, mirrored, np.rot90(lossy, 2), np.rot90(mirrored, 2)]
    uprights += [np.rot90(mirrored), np.rot90(lossy, -1), np.rot90(mirrored, -1), np.rot90(lossy)]
    for orientation, upright in enumerate(uprights, 1):
        exif = Image.Exif()
        exif[ORIENTATION] = orientation
        files[f"JPEG with orientation {orientation}"] = encoded(picture, "JPEG", exif=exif), upright
    tags = struct.pack("<IH HHII HHI4s I", 8, 2, ORIENTATION, 3, 1, 6, RESOLUTION, 2, 4, b"72", 0)
    files["JPEG with a tag of a wrong type"] = encoded(picture, "JPEG", exif=b"Exif\0\0II*\0" + tags), uprights[5]
    files["PNG with unreadable EXIF data"] = encoded(picture, exif=b"Exif\0\0no TIFF at all"), pixels
    files["JPEG with a second frame"] = encoded(picture, "MPO", save_all=True, append_images=[other]), lossy
    files["progressive JPEG"] = encoded(picture, "JPEG", progressive=True), lossy
    cmyk = encoded(picture.convert("CMYK"), "JPEG")
    files["CMYK JPEG"] = cmyk, np.asarray(Image.open(io.BytesIO(cmyk)).convert("RGB"))

    with_holes = Image.fromarray(np.dstack([pixels, np.where(is_hole, 0, 255).astype(np.uint8)]))
    on_white = np.where(is_hole, 255, pixels)
    files["PNG with transparency"] = encoded(with_holes), on_white
    files["PNG that is half transparent"] = encoded(Image.new("LA", (9, 9), (0, 128))), np.full((9, 9, 3), 127)
    files["WebP with transparency"] = encoded(with_holes, "WEBP", lossless=True), on_white
    files["gray PNG of 16 bits"] = encoded(Image.fromarray(gray.astype(np.uint16) * 257)), np.dstack([gray] * 3)
    keyed = encoded(Image.fromarray(np.where(is_hole[..., 0], 1, gray.astype(np.uint16) * 257)), transparency=1)
    files["gray PNG of 16 bits with transparency"] = keyed, np.where(is_hole, 255, np.dstack([gray] * 3))
    deep_rows = [row.tobytes() for row in (pixels.astype(np.uint16) * 257).astype(">u2")]
    files["colour PNG of 16 bits"] = raw_png(45, 30, 16, 2, deep_rows), pixels

    indexed = picture.quantize(16)
    colours, is_first = np.asarray(indexed.convert("RGB")), (np.asarray(indexed) == 0)[..., None]
    files["PNG with a palette"] = encoded(indexed, transparency=0), np.where(is_first, 255, colours)
    files["GIF with transparency"] = encoded(indexed, "GIF", transparency=0), np.where(is_first, 255, colours)
    files["animated GIF"] = encoded(indexed, "GIF", save_all=True, append_images=[other]), colours
    files["animated WebP"] = encoded(picture, "WEBP", lossless=True, save_all=True, append_images=[other]), pixels
    files["one pixel"] = encoded(Image.new("RGB", (1, 1), (200, 10, 30))), np.array([[[200, 10, 30]]])
    return {kind: (content, Image.fromarray(shown.astype(np.uint8))) for kind, (content, shown) in files.items()}


def bad_files():
    """Return, by its kind, a file and words of its refusal."""
    picture, files = draw(200, 150), {}
    for format in "JPEG", "PNG", "WEBP", "GIF":
        whole = encoded(picture, format)
        files[f"half of a {format} file"] = whole[: len(whole) // 2], "is truncated or damaged"
    huge_gif = bytearray(encoded(picture, "GIF"))
    huge_gif[6:10] = b"\xff" * 4
    progressive = encoded(picture, "JPEG", progressive=True)
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    return files | {
        "a JPEG of many scans": (progressive[:-2] + 100 * last_scan + progressive[-2:], "over the limit of 100 scans"),
        "a JPEG of many tags": (progressive[:2] + 101 * b"\xff\xe1\0\x08Exif\0\0" + progressive[2:], "100 segments"),
        "an empty file": (b"", "is not a JPEG, PNG, WebP or GIF file"),
        "a page": (b"<html></html>", "is not a JPEG, PNG, WebP or GIF file"),
        "a TIFF file": (encoded(picture, "TIFF"), "is not a JPEG, PNG, WebP or GIF file"),
        "a large PNG": (blank_png(9000, 9000), "has 9000 x 9000 pixels, and the limit is 67108864"),
        "a huge PNG": (blank_png(20000, 20000), "has too many pixels"),
        "a huge GIF": (bytes(huge_gif), "has too many pixels"),
        "a thin PNG": (blank_png(1, 70000), "each side must have from 1 to 65535"),
    }


class Site(ThreadingHTTPServer):
    """For each path, `pages` has the bytes of a file, the URL of a redirect, or a function that answers."""

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.pages, self.requests = {}, []
        self.closing = threading.Event()

    def url(self, path, host=None):
        return f"http://{host or self.server_address[0]}:{self.server_port}{path}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, dict(self.headers)))
        page = self.server.pages.get(self.path)
        with contextlib.suppress(ConnectionError):
            if callable(page):
                page(self)
            elif isinstance(page, str):
                self.answer(302, {"Location": page, "Set-Cookie": "a=b"})
            else:
                self.answer(200 if page else 404, {"Content-Length": len(page or b"")}, page or b"")

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
