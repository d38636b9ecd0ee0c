import io

import pytest
from PIL import Image

from guardrail import Guard, InputError
from guardrail.testing import confident
from guardrail.values import images
from tests.policies import policy


def sent(image):
    model = confident("A square")
    Guard(policy(), model=model).ask("What is this?", images=[image])
    (url,) = {url for request in model.requests for url in request.images}
    return Image.open(io.BytesIO(images.split(url)[1]))


@pytest.mark.parametrize(
    "mode, colour, suffix, seen",
    [
        ("RGB", (255, 0, 0), "png", (255, 0, 0)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("L", 100, "png", (100, 100, 100)),
        ("I;16", 25700, "png", (100, 100, 100)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("RGB", (0, 0, 255), "bmp", (0, 0, 255)),
    ],
)
def test_image_is_sent_as_a_viewer_shows_it(tmp_path, mode, colour, suffix, seen):
    path = tmp_path / f"square.{suffix}"
    Image.new(mode, (8, 8), colour).save(path)
    for given in (path, str(path), path.read_bytes(), Image.open(path)):
        assert sent(given).getpixel((4, 4)) == pytest.approx(seen, abs=2)


def test_rotated_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (20, 10)).save(tmp_path / "photo.jpg", exif=exif)
    assert sent(tmp_path / "photo.jpg").size == (10, 20)


@pytest.mark.parametrize("fault", ["missing", "text", "cut short", "too large", "folder"])
def test_unusable_image_is_named_and_costs_no_call(tmp_path, fault):
    path = tmp_path / "photo.png"
    Image.effect_noise((64, 64), 50).save(path)
    if fault in ("missing", "folder"):
        path.unlink()
    if fault == "folder":
        path.mkdir()
    if fault in ("text", "cut short"):
        path.write_bytes(b"hello" if fault == "text" else path.read_bytes()[:300])
    model = confident("Noise")
    with pytest.raises(InputError, match=r"photo\.png"):
        Guard(policy(limits={"image_bytes": 1000}), model=model).ask("What is it?", images=[path])
    assert model.requests == []


@pytest.mark.parametrize("url", ["data:image/png;base64,aGVsbG8=", "data:image/png;base64,@@"])
def test_broken_inline_image_is_refused(url):
    with pytest.raises(InputError, match="image"):
        sent(url)


@pytest.mark.parametrize("url", ["http://127.0.0.1:9/cat.png", "cat.png", "file:///cat.png"])
def test_decoding_fetches_and_opens_nothing(url):
    with pytest.raises(InputError, match="data: URL"):
        images.decode(url)
