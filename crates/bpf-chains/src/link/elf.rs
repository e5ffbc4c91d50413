//! The sections, symbols and relocations of a BPF object file.

use std::collections::{BTreeMap, HashMap};

use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, SymbolIndex};

use super::{LinkError, printable};

/// A place in an object: a section's index and an offset in it.
pub(super) type Position = (usize, u64);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Code,
    Constants,
    Variables,
    /// Debug information, tables, and whatever else is not part of a running program.
    Other,
}

pub(super) struct Section<'a> {
    pub name: String,
    pub kind: Kind,
    pub size: u64,
    pub alignment: u64,
    /// Empty if the section is all zeros.
    pub data: &'a [u8],
    /// By their offset in this section.
    pub relocations: BTreeMap<u64, Relocation>,
}

#[derive(Clone, Copy)]
pub(super) struct Relocation {
    /// One of `R_BPF_*`. The addend is in the bytes that it applies to.
    pub kind: u32,
    /// An index into [`Object::symbols`].
    pub symbol: usize,
}

pub(super) struct Symbol {
    pub name: String,
    /// `None` if the object does not define it.
    pub position: Option<Position>,
    pub size: u64,
    pub binding: u8,
}

pub(super) struct Object<'a> {
    pub sections: Vec<Section<'a>>,
    pub symbols: Vec<Symbol>,
    /// The symbol of each function.
    pub functions: BTreeMap<Position, usize>,
}

impl From<object::Error> for LinkError {
    fn from(error: object::Error) -> Self {
        Self::Object(error.to_string())
    }
}

fn name(bytes: &[u8]) -> String {
    printable(&String::from_utf8_lossy(bytes))
}

impl<'a> Object<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, LinkError> {
        let header = FileHeader64::<LE>::parse(bytes)
            .ok()
            .filter(|header| header.is_little_endian() && header.e_machine(LE) == elf::EM_BPF);
        let header = header.ok_or(LinkError::Object("compile it with clang -target bpf".into()))?;
        let table = header.sections(LE, bytes)?;
        let symbols = table.symbols(LE, bytes, elf::SHT_SYMTAB)?;
        let mut object = Self { sections: vec![], symbols: vec![], functions: BTreeMap::new() };

        let mut relocations = HashMap::new();
        for header in table.iter() {
            if let Some((entries, _)) = header.rel(LE, bytes)? {
                relocations.insert(header.sh_info(LE) as usize, entries);
            }
        }
        for (index, header) in table.enumerate() {
            let name = name(table.section_name(LE, header)?);
            let has = |flag: u32| header.sh_flags(LE) & u64::from(flag) != 0;
            let kind = match header.sh_type(LE) {
                elf::SHT_RELA => return Err(LinkError::Object("it has RELA relocations".into())),
                _ if has(elf::SHF_TLS) => return Err(LinkError::ThreadLocal),
                elf::SHT_NOBITS => Kind::Variables,
                _ if !has(elf::SHF_ALLOC) => Kind::Other,
                _ if has(elf::SHF_EXECINSTR) => Kind::Code,
                _ if has(elf::SHF_WRITE) => Kind::Variables,
                _ => Kind::Constants,
            };
            let entries = relocations.get(&index.0).copied().unwrap_or_default();
            let relocations = entries.iter().map(|entry| {
                let symbol = entry.r_sym(LE) as usize;
                symbols.symbol(SymbolIndex(symbol))?;
                Ok((entry.r_offset.get(LE), Relocation { kind: entry.r_type(LE), symbol }))
            });
            object.sections.push(Section {
                name,
                kind,
                size: header.sh_size(LE),
                alignment: header.sh_addralign(LE).max(1),
                data: header.data(LE, bytes)?,
                relocations: relocations.collect::<Result<_, LinkError>>()?,
            });
        }

        for (index, symbol) in symbols.enumerate() {
            let name = name(symbols.symbol_name(LE, symbol)?);
            let (value, size) = (symbol.st_value(LE), symbol.st_size(LE));
            let position = match symbols.symbol_section(LE, symbol, index)? {
                Some(section) => table.section(section).map(|_| Some((section.0, value)))?,
                // `-fcommon` leaves it to the linker to allocate. The value is the alignment.
                None if symbol.is_common(LE) => {
                    object.sections.push(Section {
                        name: format!(".bss.{name}"),
                        kind: Kind::Variables,
                        size,
                        alignment: value.max(1),
                        data: &[],
                        relocations: BTreeMap::new(),
                    });
                    Some((object.sections.len() - 1, 0))
                }
                None => None,
            };
            if let Some(position) = position
                && symbol.st_type() == elf::STT_FUNC
            {
                object.functions.insert(position, index.0);
            }
            object.symbols.push(Symbol { name, position, size, binding: symbol.st_bind() });
        }
        Ok(object)
    }

    /// The contents of the named section, or nothing.
    pub fn data(&self, name: &str) -> &'a [u8] {
        self.sections.iter().find(|section| section.name == name).map_or(&[], |found| found.data)
    }

    /// The function that starts at `position`.
    pub fn function(&self, position: Position) -> Option<&Symbol> {
        self.functions.get(&position).map(|&symbol| &self.symbols[symbol])
    }
}
