"""HTML to text. It runs in a child process, because a large page takes many seconds."""

from reyn.effects.ops.errors import OpError


def html_to_text(octets: str, charset: str | None) -> str:
    """`octets` is the page's bytes as Latin-1: the page itself may name its encoding."""
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    converter = MarkdownConverter(
        heading_style="ATX", strip=["img"], escape_underscores=False, escape_asterisks=False
    )
    page = BeautifulSoup(octets.encode("latin-1"), "html.parser", from_encoding=charset)
    try:
        return str(converter.convert_soup(page)).strip()
    except RecursionError:
        raise OpError("too_large", "The page nests its elements too deeply to be read.") from None
