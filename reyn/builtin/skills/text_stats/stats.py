import re

UNSPACED = "[\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff]"
SENTENCE_END = r"[.!?][\"'”’)]*\s|[。！？]"


def count(artifact):
    text = artifact["input"]["data"]["text"].replace("\r\n", "\n")
    spaced = re.sub(UNSPACED, " x ", text)
    return {
        "characters": len(text),
        "words": count_worded(spaced.split()),
        "sentences": count_worded(re.split(SENTENCE_END, text)),
        "lines": len(text.splitlines()),
    }


def count_worded(pieces):
    return len([piece for piece in pieces if any(character.isalnum() for character in piece)])
