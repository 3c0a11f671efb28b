"""The symbols that a 64-bit little-endian object file needs from outside."""

import struct


def undefined_symbols(image):
    """As C spells them."""
    return {b"\x7fELF": _in_elf, b"\xcf\xfa\xed\xfe": _in_mach_o}[image[:4]](image)


def _name(image, start):
    return image[start : image.index(b"\0", start)].decode()


def _in_elf(image):
    (start,), (count,) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<H", image, 0x3C)
    # Each has a type, an offset, a size and a link to another.
    sections = list(struct.iter_unpack("<4xI16xQQI20x", image[start : start + 64 * count]))
    _, offset, size, strings = next(section for section in sections if section[0] == 2)  # SHT_SYMTAB
    symbols = struct.iter_unpack("<I2xH16x", image[offset : offset + size])
    return {_name(image, sections[strings][1] + name) for name, section in symbols if name and not section}


def _in_mach_o(image):
    start = 32
    while (command := struct.unpack_from("<II", image, start))[0] != 2:  # LC_SYMTAB
        start += command[1]
    offset, count, strings = struct.unpack_from("<III", image, start + 8)
    symbols = struct.iter_unpack("<IB11x", image[offset : offset + 16 * count])
    return {_name(image, strings + name).removeprefix("_") for name, kind in symbols if not kind & 0x0E}  # N_UNDF
