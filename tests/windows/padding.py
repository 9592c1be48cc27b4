"""Which bytes of each kernel's parameter struct belong to a member. The rest is padding, with stack leftovers."""

import math
import re
import subprocess

from elftools.elf.elffile import ELFFile

from buildsys import ROOT
from ci.windows import convert, tools


def _value(entry, name):
    return entry.attributes[f"DW_AT_{name}"].value


def _type(entry):
    found = entry.get_DIE_from_attribute("DW_AT_type")
    return _type(found) if found.tag in ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_restrict_type") else found


def _mask(kind):
    if kind.tag == "DW_TAG_pointer_type":
        return [True] * 8
    if kind.tag == "DW_TAG_array_type":
        return _mask(_type(kind)) * math.prod(_value(axis, "count") for axis in kind.iter_children())
    is_struct = kind.tag in ("DW_TAG_structure_type", "DW_TAG_class_type")
    mask = [not is_struct] * _value(kind, "byte_size")
    for member in kind.iter_children():
        if "DW_AT_data_member_location" in member.attributes:
            for offset, is_used in enumerate(_mask(_type(member)), _value(member, "data_member_location")):
                mask[offset] |= is_used
    return mask


def member_masks(line, scratch):
    """By the kernel's name, from the debugging information of the host side compiled for Linux."""
    masks, target = {}, scratch / "described.o"
    for source in ROOT.glob("csrc/*/*.cu"):
        flags = [*convert.common_flags(line), *convert.host_side_flags(line), "-O0", "-g", "-fstandalone-debug"]
        subprocess.run([tools.clang()[0], "--gcc-toolchain=/usr", *flags, "-c", source, "-o", target], check=True)
        with target.open("rb") as file:
            for entry in next(ELFFile(file).get_dwarf_info().iter_CUs()).iter_DIEs():
                name = _value(entry, "linkage_name").decode() if "DW_AT_linkage_name" in entry.attributes else ""
                kernel, is_stub = re.subn(r"(\d\d)__device_stub__", lambda match: str(int(match[1]) - 15), name)
                for child in entry.iter_children() if is_stub else ():
                    if child.tag == "DW_TAG_formal_parameter":
                        masks[kernel] = _mask(_type(child))
    return masks
