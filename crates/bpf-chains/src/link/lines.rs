//! Source lines, from the line information in an object's `.BTF.ext` section.
//!
//! Linux's `Documentation/bpf/btf.rst` describes the format.

use std::collections::HashMap;
use std::fmt;

use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::elf::{Object, Position};
use super::printable;

/// A place in the source.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceLine {
    /// The file, as the compiler named it.
    pub file: String,
    /// The line, counted from 1.
    pub line: u32,
    /// The line's text, if the object has it.
    pub text: String,
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)?;
        if self.text.is_empty() { Ok(()) } else { write!(f, ": {}", self.text) }
    }
}

/// How both `btf_header` and `btf_ext_header` start. Each then locates two parts.
#[derive(FromBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Header {
    magic_version_flags: u32,
    hdr_len: u32,
    /// The types, or the function information.
    first: [u32; 2],
    /// The offset and length of the strings, or of the line information.
    second: [u32; 2],
}

/// `bpf_line_info`.
#[derive(FromBytes)]
#[repr(C)]
struct LineInfo {
    insn_off: u32,
    file_name_off: u32,
    line_off: u32,
    /// The low ten bits are the column.
    line_col: u32,
}

fn second_part(section: &[u8]) -> Option<&[u8]> {
    let (Header { hdr_len, second: [offset, len], .. }, _) =
        Header::read_from_prefix(section).ok()?;
    section.get(hdr_len as usize + offset as usize..)?.get(..len as usize)
}

/// The source line that starts at each instruction.
#[derive(Default)]
pub(super) struct Lines<'a> {
    strings: &'a [u8],
    starts: HashMap<Position, LineInfo>,
}

impl<'a> Lines<'a> {
    /// `None` if the object has no line information, or that is damaged.
    pub fn new(object: &Object<'a>) -> Option<Self> {
        let strings = second_part(object.data(".BTF"))?;
        let mut lines = Self { strings, starts: HashMap::new() };
        let (record_bytes, mut rest) =
            u32::read_from_prefix(second_part(object.data(".BTF.ext"))?).ok()?;
        while let Ok(([name, count], records)) = <[u32; 2]>::read_from_prefix(rest) {
            let name = lines.string(name);
            let section = object.sections.iter().position(|section| section.name == name)?;
            rest = records;
            for _ in 0..count {
                let record;
                (record, rest) = rest.split_at_checked(record_bytes as usize)?;
                let (info, _) = LineInfo::read_from_prefix(record).ok()?;
                lines.starts.insert((section, info.insn_off.into()), info);
            }
        }
        Some(lines)
    }

    pub fn starting_at(&self, position: Position) -> Option<SourceLine> {
        let info = self.starts.get(&position)?;
        // Line 0 marks code that belongs to no line.
        let line = Some(info.line_col >> 10).filter(|&line| line != 0)?;
        Some(SourceLine {
            file: self.string(info.file_name_off),
            line,
            text: self.string(info.line_off),
        })
    }

    fn string(&self, offset: u32) -> String {
        let rest = self.strings.get(offset as usize..).unwrap_or_default();
        let string = std::ffi::CStr::from_bytes_until_nul(rest).unwrap_or_default();
        printable(&string.to_string_lossy())
    }
}
