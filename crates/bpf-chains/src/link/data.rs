//! Collects the data sections that a program refers to, and the pointers in them.

use std::collections::HashMap;

use super::elf::{Kind, Object, Relocation};
use super::{CONTEXT_SECTION, LinkError};
use crate::layout::SECTION_ALIGNMENT;
use crate::{Image, Interface, Pointer, Section};

/// The relocation of a 64-bit address in data.
const R_BPF_64_ABS64: u32 = 2;

pub(super) struct Data<'a> {
    object: &'a Object<'a>,
    max_bytes: usize,
    sections: Vec<Section>,
    /// For each of the object's sections in use, its section in the image and its offset there.
    placed: HashMap<usize, (u32, u32)>,
    /// The object's sections that are placed, but whose pointers are not yet resolved.
    unresolved: Vec<usize>,
}

impl<'a> Data<'a> {
    /// Refuses sections that no program may have, whether or not it refers to them.
    pub fn new(object: &'a Object<'a>, interface: Interface) -> Result<Self, LinkError> {
        let mut placed = HashMap::new();
        for (index, section) in object.sections.iter().enumerate() {
            let (name, size) = (section.name.as_str(), section.size);
            let is_run_by_loader = [".init_array", ".fini_array", ".ctors", ".dtors"];
            if is_run_by_loader.iter().any(|prefix| name.starts_with(prefix)) {
                return Err(LinkError::Constructor);
            } else if name == ".maps" || name.split('/').next() == Some("maps") {
                let is_map = |position: Option<_>| matches!(position, Some((at, _)) if at == index);
                let map = object.symbols.iter().rfind(|symbol| is_map(symbol.position));
                return Err(LinkError::Map(map.map_or(name, |map| &map.name).into()));
            } else if name == CONTEXT_SECTION {
                if size != interface.context_bytes as u64 {
                    return Err(LinkError::Context(size as usize, interface.context_bytes));
                }
                placed.insert(index, (Image::CONTEXT, 0));
            } else if matches!(section.kind, Kind::Constants | Kind::Variables)
                && size > interface.max_data_bytes as u64
            {
                return Err(LinkError::Size(name.into(), interface.max_data_bytes));
            }
        }
        let max_bytes = interface.max_data_bytes;
        Ok(Self { object, max_bytes, sections: vec![], placed, unresolved: vec![] })
    }

    /// What a relocation refers to: a section of the image, and an offset from its start.
    pub fn resolve(
        &mut self,
        relocation: Relocation,
        addend: u64,
    ) -> Result<(u32, u64), LinkError> {
        let symbol = &self.object.symbols[relocation.symbol];
        let (index, offset) =
            symbol.position.ok_or_else(|| LinkError::Undefined(symbol.name.clone()))?;
        let offset = offset.wrapping_add(addend);
        let (section, start) = match self.object.sections[index].kind {
            Kind::Constants | Kind::Variables => self.place(index)?,
            Kind::Code => {
                let function = self.object.function((index, offset));
                let name = function.map_or("a label", |function| &function.name);
                return Err(LinkError::CodeAddress(name.into()));
            }
            Kind::Other => return Err(LinkError::damaged()),
        };
        Ok((section, offset.wrapping_add(start.into())))
    }

    /// Constants share one section of the image, since compilers make many small ones. Variables
    /// keep their sections, which the program's host finds by name.
    fn place(&mut self, index: usize) -> Result<(u32, u32), LinkError> {
        if let Some(&place) = self.placed.get(&index) {
            return Ok(place);
        }
        let source = &self.object.sections[index];
        if source.alignment > SECTION_ALIGNMENT as u64 {
            return Err(LinkError::Alignment(source.name.clone(), source.alignment));
        }
        let read_only = source.kind == Kind::Constants;
        let shared = self.sections.iter().position(|section| section.read_only && read_only);
        let number = shared.unwrap_or_else(|| {
            let name = if read_only { ".rodata" } else { &source.name }.into();
            self.sections.push(Section { name, read_only, ..Section::default() });
            self.sections.len() - 1
        });
        let section = &mut self.sections[number];
        let start = section.size.next_multiple_of(source.alignment as u32);
        section.size = start + source.size as u32;
        section.data.resize(start as usize, 0);
        section.data.extend(source.data);
        if self.sections.iter().map(|section| section.size as usize).sum::<usize>() > self.max_bytes
        {
            return Err(LinkError::Size(source.name.clone(), self.max_bytes));
        }
        self.placed.insert(index, (number as u32, start));
        self.unresolved.push(index);
        Ok((number as u32, start))
    }

    /// Resolves the pointers in the sections, which may bring in more sections.
    pub fn finish(mut self) -> Result<Vec<Section>, LinkError> {
        while let Some(index) = self.unresolved.pop() {
            let (source, (number, start)) = (&self.object.sections[index], self.placed[&index]);
            for (&offset, &relocation) in &source.relocations {
                if relocation.kind != R_BPF_64_ABS64 {
                    return Err(LinkError::Relocation(source.name.clone(), relocation.kind));
                }
                let addend = source.data.get(offset as usize..).and_then(<[u8]>::first_chunk);
                let addend = u64::from_le_bytes(*addend.ok_or_else(LinkError::damaged)?);
                let (target, addend) = self.resolve(relocation, addend)?;
                let (section, offset) =
                    (&mut self.sections[number as usize], start + offset as u32);
                section.data[offset as usize..][..8].copy_from_slice(&addend.to_le_bytes());
                section.pointers.push(Pointer { offset, section: target });
            }
        }
        for Section { data, .. } in &mut self.sections {
            data.truncate(data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
        }
        Ok(self.sections)
    }
}
