"""The stock templates for which TRL trains on a copy of its own. It knows them by their exact text."""

from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

# Their SHA-256 in TRL 1.21, since the machine that edits a template is often not the one that trains.
_KNOWN = """
013eed6054 01ee174280 02b18e11e3 03b1bbff20 040344d19f 0a64db92e9 0b5c439b5b 0d7e56ca41 0dcc734022 1701110ca6
1b8361565c 1d35a24a2a 2147c474f4 22e97ba043 2364b8e2ae 26a5955692 273d8e0e68 2b83123794 2c17243a97 2d3c724b3c
2f1b4d75d0 32bf2564d2 33204f1acb 36e3a42e5c 3802169b2a 3b74d76d8b 3b8267e54b 3e0e275a52 4039eed0f2 40c21f34cf
43a92aacc2 444819b8ad 44f815868b 4569018506 45a1d5635a 48ab0f7e16 49a944c981 4e9918361c 53671bac29 5504d163d8
55b2f4a26a 563b1ce7d6 56a1447ad3 58933db77d 603a42db29 64f85b1980 66291cf004 6a1015c47c 6b9d4f0930 6cd0e94d9b
6d549883b5 6e50812c1e 6fe86401cd 781d10940f 78d976a442 793202280c 82753bef5c 830005085d 86d92dc38b 872be49dbb
87a2728cb8 8b645fb37c 8d9e3a3c11 90c33aee14 93c0e9aa36 94899c0f91 9aa76abe9d 9aeb7eac68 9d1a7ef792 9d879ef910
9f227ebd4d a0006a7254 a0bc6f6fc7 a4aee8afcf a4c9919cbb a55ee1b166 a67c8ce579 a7dbce598b ad18adf351 af16f65496
af80b984f1 af9c023388 b48c47f644 b6835114b7 ba03a121d0 bbc58aad99 c3cf9e34ab c64086c5fe cafb64e0e9 cbb504cb43
ceede2b040 cef187400d d63ad536c3 d6bcdfaa05 d82792f959 dadad29ff2 dbbb99fb4d dcaee66df7 dedbb4dae7 e7deee0348
e84f32a23f eba6e269f6 ecd6ae513f edbb35ef12 f5186d42d9 fb2b873612 fe4120415a febf589225
"""


def trl_has_a_copy(source: str) -> bool:
    """The files of an installed TRL are read, since importing it would load torch."""
    if sha256(source.strip().encode(errors="surrogatepass")).hexdigest()[:10] in _KNOWN.split():
        return True
    spec = find_spec("trl")
    copies = Path(spec.origin).parent.glob("chat_templates/*_training.jinja") if spec and spec.origin else ()
    stock = (path.with_name(path.name.replace("_training", "")) for path in copies)
    return any(path.is_file() and path.read_text(encoding="utf-8").strip() == source.strip() for path in stock)
