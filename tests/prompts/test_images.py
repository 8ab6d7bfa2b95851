"""Tests for images in requests."""

import base64

from bulkgen.prompts import images

PNG = b"\x89PNG\r\n\x1a\n"


def test_images_are_inlined_within_their_limits_and_a_changed_file_is_sent_again(ws, provider, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 100)
    files = {"feed/a.png": PNG, "feed/big.png": PNG * 20, "feed/notes.png": b"text", "secret.png": PNG}
    for name, data in files.items():
        ws.write(name, data)
    (ws.folder / "feed/link.png").symlink_to(ws.folder / "secret.png")
    photos = ["a.png", "https://example.com/a.jpg", None, "big.png", "notes.png", "../secret.png", "link.png", "no.png"]
    ws.input([{"id": index, "photo": photo} for index, photo in enumerate(photos)], "feed/in.jsonl")
    ws.job(input="feed/in.jsonl", prompt="{{ id }}", images=["{{ photo }}"])
    assert ws.run().errors == {"invalid_input": 5}
    sent = {request.prompt: request.messages[0]["content"] for request in provider.requests}
    assert sent["0"][1]["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    assert (sent["1"][1]["image_url"]["url"], sent["2"]) == (photos[1], "2")
    ws.write("feed/a.png", PNG + b"!")
    assert ws.run().requests == 1
