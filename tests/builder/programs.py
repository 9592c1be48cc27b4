"""The functions in a compiled file, in a form that does not depend on where they lie."""

import re
import subprocess
import tempfile
from pathlib import Path

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

# So that every function, variable and constant can be told from the others. Without the last flag, gcc leaves out the
# clean-up after a call if it happens to have compiled the callee already, and has seen that it cannot throw.
HOST_FLAGS = ["-O0", "-ffunction-sections", "-fdata-sections", "-fmerge-constants", "-fnon-call-exceptions"]
# gcc numbers what has no name, and nvcc puts a hash of its input into the names that are a file's own.
_NUMBERED = re.compile(r"\d+\._(anon_)?\d+|(?<=_)[0-9a-f]{8}(?=_|\b|\d+[A-Za-z_])(_\d+)?|(?<=tmpxft_)\w+")


def _name(symbol):
    return _NUMBERED.sub("", symbol)


def _target(symbol, addend, sections):
    """A constant stands for itself."""
    section = sections[symbol["st_shndx"]] if isinstance(symbol["st_shndx"], int) else None
    if section is not None and section["sh_flags"] & SH_FLAGS.SHF_MERGE:
        data = section.data()[symbol["st_value"] :]
        is_text = section["sh_flags"] & SH_FLAGS.SHF_STRINGS
        return data.partition(b"\0")[0] if is_text else data[: section["sh_entsize"]]
    return _name(symbol.name or section.name), addend


def host_functions(file):
    """Each one's instructions and what they refer to. The file must be an object, compiled with HOST_FLAGS."""
    with open(file, "rb") as stream:
        elf = ELFFile(stream)
        sections, symbols = list(elf.iter_sections()), list(elf.get_section_by_name(".symtab").iter_symbols())
        found = {_name(section.name): [section.data()] for section in sections if section.name.startswith(".text.")}
        for table in (section for section in sections if section.name.startswith(".rela.text.")):
            found[_name(table.name[len(".rela") :])] += [
                (entry["r_offset"], _target(symbols[entry["r_info_sym"]], entry["r_addend"], sections))
                for entry in table.iter_relocations()
            ]
    return found


def machine_code(file, cuobjdump):
    """Each kernel's instructions and constants, for each GPU."""
    found = []
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([cuobjdump, "-xelf", "all", file], cwd=folder, capture_output=True, check=False)
        for cubin in Path(folder).iterdir():
            with cubin.open("rb") as stream:
                sections = ELFFile(stream).iter_sections()
                gpu = cubin.suffixes[-2]
                found += [
                    (gpu, _name(s.name), s.data()) for s in sections if s.name.startswith((".text.", ".nv.constant"))
                ]
    return sorted(found)
