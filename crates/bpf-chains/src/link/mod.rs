//! Links a BPF object file into an image.
//!
//! Every relocation in what the entry point reaches is either applied or refused by name.

mod code;
mod data;
mod elf;
mod frames;
mod lines;

use self::code::Code;
use self::data::Data;
use self::elf::Object;
pub use self::lines::SourceLine;
use crate::isa::{self, Op};
use crate::layout::{FRAME_BYTES, SECTION_ALIGNMENT};
use crate::{Image, Interface};

/// The section in which a header declares the context.
pub(crate) const CONTEXT_SECTION: &str = ".bss.byway";

/// Why an object could not be linked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// The bytes are not a well-formed little-endian BPF object.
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
    /// With this section, there is more data than the interface allows.
    #[error(
        "section {0:?} brings the constants and variables to over {1} bytes; make them smaller"
    )]
    Size(String, usize),
    /// A section asks for more alignment than an arena gives.
    #[error("section {0:?} has a variable aligned to {1} bytes; use at most {SECTION_ALIGNMENT}")]
    Alignment(String, u64),
    /// A function's local variables do not fit in its stack frame.
    #[error(
        "the local variable {variable:?} is in a stack frame of {frame_bytes} bytes, and the limit \
         is {FRAME_BYTES}; make large arrays static"
    )]
    Frame {
        /// One of the variables.
        variable: String,
        /// The least size of the frame.
        frame_bytes: u64,
    },
    /// The program uses a function or variable that is not in the object.
    #[error("the object uses {0:?} but does not define it; there is no C library, so define it")]
    Undefined(String),
    /// The program takes the address of a function or a label.
    #[error(
        "the object takes the address of {0:?}, but there are no calls or jumps through pointers; use a switch"
    )]
    CodeAddress(String),
    /// The object has code that a loader should run.
    #[error("the object has a constructor or destructor; call it from the entry point instead")]
    Constructor,
    /// The object has thread-local variables.
    #[error("the object has a thread-local variable; use a global one")]
    ThreadLocal,
    /// A section has a relocation of this type, which is not a call or a 64-bit address.
    #[error("section {0:?} has a relocation of type {1}; keep addresses in pointers of 64 bits")]
    Relocation(String, u32),
}

impl LinkError {
    fn damaged() -> Self {
        Self::Object("it is damaged".into())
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
    /// Links an ELF object. Do this in the process that owns the object, never in a daemon: the
    /// time and memory that it takes are not bounded.
    pub fn new(object: &[u8], interface: Interface) -> Result<Self, LinkError> {
        // The parser needs its input aligned, as the heap is and `include_bytes!` is not.
        let object = Vec::from(object);
        let object = Object::parse(&object)?;
        let mut data = Data::new(&object, interface)?;
        let is_entry =
            |(section, _): &&elf::Position| !object.sections[*section].name.starts_with(".text");
        let entries: Vec<_> = object.functions.keys().filter(is_entry).collect();
        let [&entry] = entries[..] else { return Err(LinkError::EntryPoints(entries.len())) };
        let Code { slots, lines, .. } = Code::link(&object, entry, &mut data)?;
        // Without a copy of r10, every stack access has an offset that the validator checks.
        let copies_r10 = |pc| isa::decode(&slots, pc, |_| None).is_ok_and(Op::copies_frame_pointer);
        if (0..slots.len()).any(copies_r10)
            && let Some(error) = frames::overrun(&object)
        {
            return Err(error);
        }
        let name = object.symbols[object.functions[&entry]].name.clone();
        Ok(Self { name, image: Image { code: slots, sections: data.finish()? }, lines })
    }

    /// The source of an instruction, if the object was compiled with `-g`.
    pub fn source(&self, instruction: u32) -> Option<&SourceLine> {
        let after = self.lines.partition_point(|(first, _)| *first <= instruction);
        self.lines[..after].last().map(|(_, line)| line)
    }
}

/// Text from an object, made safe for a terminal.
fn printable(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}
