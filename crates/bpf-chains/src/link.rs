//! Links a clang object into an image, with aya.

use std::collections::HashSet;
use std::fmt;

use aya_obj::btf::Btf;
use aya_obj::{EbpfSectionKind, Object};

use crate::{Image, Interface, Section};

/// The section in which a header declares the context.
pub(crate) const CONTEXT_SECTION: &str = ".bss.byway";

/// Why an object could not be linked.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    /// The bytes are not a sound little-endian BPF object.
    #[error("not a usable BPF object: {0}")]
    Object(String),
    /// The object does not hold exactly one entry point.
    #[error("the object has {0} entry points and needs one, defined with the header's macro")]
    EntryPoints(usize),
    /// The object declares a map.
    #[error("the object declares the map {0:?}; use a global array instead")]
    Map(String),
    /// The object was compiled against another header.
    #[error("the object's context has {0} bytes, not {1}: it was built with another header")]
    Context(usize, usize),
}

/// A place in the C source.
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

/// A linked object.
#[derive(Clone, Debug, Default)]
pub struct Linked {
    /// The name of its entry point.
    pub name: String,
    /// Its instructions and data.
    pub image: Image,
    /// The first instruction of each source line, in order.
    lines: Vec<(u32, SourceLine)>,
}

impl Linked {
    /// Links an ELF object. Do this in the process that owns the object, never in a daemon: aya's
    /// parser is not hardened.
    pub fn new(object: &[u8], interface: Interface) -> Result<Self, LinkError> {
        // A 64-bit little-endian ELF file for machine 247.
        if !object.starts_with(b"\x7fELF\x02\x01") || object.get(18..20) != Some(&[247, 0]) {
            return Err(LinkError::Object("compile it with clang -target bpf".into()));
        }
        // The parser needs its input aligned, as the heap is and `include_bytes!` is not.
        std::panic::catch_unwind(|| link(&Vec::from(object), interface))
            .unwrap_or_else(|_| Err(LinkError::Object("it is damaged".into())))
    }

    /// The source of an instruction, if the object was compiled with `-g`.
    pub fn source(&self, instruction: u32) -> Option<&SourceLine> {
        let after = self.lines.partition_point(|(first, _)| *first <= instruction);
        self.lines[..after].last().map(|(_, line)| line)
    }
}

fn unusable(error: impl std::error::Error) -> LinkError {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
    let causes: Vec<_> = causes.map(ToString::to_string).collect();
    LinkError::Object(printable(&causes.join(": ")))
}

/// Text from an object, made safe for a terminal.
fn printable(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}

fn link(object: &[u8], interface: Interface) -> Result<Linked, LinkError> {
    let mut object = Object::parse(object).map_err(unusable)?;
    let entries: Vec<_> = object.programs.iter().collect();
    let [(name, entry)] = entries[..] else { return Err(LinkError::EntryPoints(entries.len())) };
    let (name, entry) = (printable(name), entry.function_key());

    let mut maps: Vec<_> = object.maps.drain().collect();
    maps.sort_by_key(|(_, map)| map.section_index());
    let (mut sections, mut numbered) = (Vec::new(), Vec::new());
    for (name, map) in &maps {
        let read_only = match map.section_kind() {
            EbpfSectionKind::Rodata => true,
            EbpfSectionKind::Data | EbpfSectionKind::Bss => false,
            _ => return Err(LinkError::Map(name.clone())),
        };
        let data = map.data();
        let index = if name != CONTEXT_SECTION {
            let used = data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
            let (size, data) = (map.value_size(), data[..used].to_vec());
            sections.push(Section { name: name.clone(), size, data, read_only });
            sections.len() as u32 - 1
        } else if data.len() == interface.context_bytes {
            Image::CONTEXT
        } else {
            return Err(LinkError::Context(data.len(), interface.context_bytes));
        };
        // aya writes this number where the kernel expects a map's descriptor.
        numbered.push((name.as_str(), index as i32, map));
    }
    let text: HashSet<_> = object.functions.keys().map(|(section, _)| *section).collect();
    object.relocate_maps(numbered.into_iter(), &text).map_err(unusable)?;
    object.relocate_calls(&text).map_err(unusable)?;

    let function = &object.functions[&entry];
    let code = function.instructions.iter().map(|slot| {
        u64::from(slot.code)
            | u64::from(slot.dst_reg()) << 8
            | u64::from(slot.src_reg()) << 12
            | u64::from(slot.off as u16) << 16
            | u64::from(slot.imm as u32) << 32
    });
    let strings = object.btf.as_ref().map(strings).unwrap_or_default();
    let string = |offset: u32| {
        let rest = strings.get(offset as usize..).unwrap_or_default();
        printable(&String::from_utf8_lossy(rest.split(|&byte| byte == 0).next().unwrap_or(rest)))
    };
    // The low ten bits are the column. Line 0 marks code that belongs to no line.
    let lines = function.line_info.line_info.iter().filter(|info| info.line_col >> 10 != 0);
    let lines = lines.map(|info| {
        let (file, text) = (string(info.file_name_off), string(info.line_off));
        (info.insn_off, SourceLine { file, line: info.line_col >> 10, text })
    });
    Ok(Linked { name, image: Image { code: code.collect(), sections }, lines: lines.collect() })
}

/// The string table, which aya offers only as the tail of the encoded whole.
fn strings(btf: &Btf) -> Vec<u8> {
    let mut bytes = btf.to_bytes();
    let str_len = u32::from_ne_bytes([bytes[20], bytes[21], bytes[22], bytes[23]]);
    bytes.split_off(bytes.len() - str_len as usize)
}
