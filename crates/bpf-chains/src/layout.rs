//! Where things are in an arena, and which addresses a program may use.
//!
//! From index 0 up, an arena holds constants, variables, the stack and the context.

use std::ops::Range;

use crate::{FaultKind, Image, Interface, Invalid, Section};

/// The address at which programs see their arena. Null pointers and small integers fall outside.
pub(crate) const ARENA_ADDRESS: u64 = 0x1000_0000;
/// The bytes of stack that each function has, as in the kernel. Frames are aligned to this too,
/// since clang aligns a local variable only relative to r10.
pub(crate) const FRAME_BYTES: usize = 512;
/// The alignment of each data section.
pub(crate) const SECTION_ALIGNMENT: usize = 64;
pub(crate) const MAX_SECTIONS: usize = 64;
/// The position of the tag in a stack address. See [`Layout::tags_frames`].
pub(crate) const TAG_SHIFT: u32 = 48;

/// The kind of a memory access.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Access {
    Load,
    Store,
}

impl Access {
    /// The fault when it is out of bounds.
    pub fn fault(self) -> FaultKind {
        match self {
            Self::Load => FaultKind::Load,
            Self::Store => FaultKind::Store,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Layout {
    /// The initial contents of everything below the stack.
    pub initial: Vec<u8>,
    pub sections: Vec<(String, Range<usize>)>,
    /// What stores may touch.
    pub writable: Range<usize>,
    /// Loads may touch everything below its end.
    pub context: Range<usize>,
    /// Whether each stack address has, from bit [`TAG_SHIFT`] up, the first index of its frame
    /// divided by [`FRAME_BYTES`]. A store below that index is a fault.
    ///
    /// Instructions do not tell the size of a frame. Where clang refers to a local array only by
    /// its end, it does not notice that the array is too large, and without the tag a store to it
    /// would land in a callee's frame or in a variable.
    pub tags_frames: bool,
}

impl Layout {
    /// Places the sections. [`Layout::add_stack`] places the rest.
    pub fn new(sections: &[Section], interface: Interface) -> Result<Self, Invalid> {
        let total: u64 = sections.iter().map(|section| u64::from(section.size)).sum();
        if sections.len() > MAX_SECTIONS || total > interface.max_data_bytes as u64 {
            return Err(Invalid::Data(interface.max_data_bytes));
        }
        if sections.iter().any(|section| section.data.len() > section.size as usize) {
            return Err(Invalid::Encoding);
        }
        let padded =
            |section: &Section| (section.size as usize).next_multiple_of(SECTION_ALIGNMENT);
        let all_bytes: usize = sections.iter().map(padded).sum();
        let variable_bytes: usize = sections.iter().filter(|s| !s.read_only).map(padded).sum();
        // The padding that aligns the stack goes below the variables, where no reset clears it.
        let mut initial = vec![0; all_bytes.next_multiple_of(FRAME_BYTES)];
        let variables_start = initial.len() - variable_bytes;
        let (mut next_constant, mut next_variable) = (0, variables_start);
        let mut placed = Vec::new();
        for section in sections {
            let next = if section.read_only { &mut next_constant } else { &mut next_variable };
            initial[*next..][..section.data.len()].copy_from_slice(&section.data);
            placed.push((section.name.clone(), *next..*next + section.size as usize));
            *next += padded(section);
        }
        let (writable, context) = (variables_start..0, 0..0);
        Ok(Self { initial, sections: placed, writable, context, tags_frames: false })
    }

    /// Places the stack and the context. `first_escaping` is the outermost frame whose address
    /// the program puts in a register other than r10.
    pub fn add_stack(
        &mut self,
        frames: usize,
        first_escaping: Option<usize>,
        interface: Interface,
    ) {
        let start = self.initial.len() + frames * FRAME_BYTES;
        self.context = start..start + interface.context_bytes;
        self.writable.end = start + interface.writable_bytes.min(interface.context_bytes);
        self.tags_frames =
            first_escaping.is_some_and(|frame| self.frame(frame).start > self.writable.start);
    }

    /// Completes the pointers among the sections' initial values.
    pub fn relocate(&mut self, sections: &[Section]) -> Option<()> {
        for (index, section) in sections.iter().enumerate() {
            for pointer in &section.pointers {
                let target = self.section_address(pointer.section)?;
                let bytes = &mut self.initial[self.sections[index].1.clone()];
                let word = bytes.get_mut(pointer.offset as usize..)?.first_chunk_mut()?;
                *word = u64::from_le_bytes(*word).wrapping_add(target).to_le_bytes();
            }
        }
        Some(())
    }

    /// The address of a section, or of [`Image::CONTEXT`].
    pub fn section_address(&self, section: u32) -> Option<u64> {
        let range = match section {
            Image::CONTEXT => &self.context,
            index => &self.sections.get(index as usize)?.1,
        };
        Some(ARENA_ADDRESS + range.start as u64)
    }

    /// Keeps any index inside the arena's allocation, whatever the processor speculates.
    pub fn mask(&self) -> usize {
        self.context.end.next_power_of_two() - 1
    }

    fn frame(&self, frame: usize) -> Range<usize> {
        let end = self.context.start - frame * FRAME_BYTES;
        end - FRAME_BYTES..end
    }

    /// The value of r10 in the given frame.
    pub fn frame_pointer(&self, frame: usize) -> u64 {
        let frame = self.frame(frame);
        let tag = if self.tags_frames { frame.start / FRAME_BYTES } else { 0 };
        (tag as u64) << TAG_SHIFT | (ARENA_ADDRESS + frame.end as u64)
    }

    /// The bits of an address that are not its tag.
    #[inline]
    pub fn address_bits(&self) -> u64 {
        if self.tags_frames { (1 << TAG_SHIFT) - 1 } else { u64::MAX }
    }

    /// The indexes that an access may touch.
    #[inline]
    pub fn bounds(&self, access: Access) -> Range<usize> {
        match access {
            Access::Load => 0..self.context.end,
            Access::Store => self.writable.clone(),
        }
    }

    /// The index of `address`, if the program may access `len` bytes there.
    #[inline]
    pub fn index(&self, address: u64, len: u64, access: Access) -> Result<usize, FaultKind> {
        let index = (address & self.address_bits()).wrapping_sub(ARENA_ADDRESS) as usize;
        let bounds = self.bounds(access);
        if !bounds.contains(&index) || len as usize > bounds.end - index {
            return Err(access.fault());
        }
        if access == Access::Store && index / FRAME_BYTES < (address >> TAG_SHIFT) as usize {
            return Err(FaultKind::Stack);
        }
        Ok(index)
    }
}
