//! Finds stack frames that are too large, from an object's DWARF.
//!
//! Clang checks the offsets from r10 that it emits, not the size of the frame. So it accepts an
//! array of any size that the function refers to only by its end.

use gimli::{AttributeValue, EndianSlice, Expression, LittleEndian, Operation};

use super::elf::Object;
use super::{LinkError, printable};
use crate::isa::FRAME_POINTER;
use crate::layout::FRAME_BYTES;

type Reader<'a> = EndianSlice<'a, LittleEndian>;
type Unit<'a> = gimli::UnitRef<'a, Reader<'a>>;
type Entry<'a> = gimli::DebuggingInformationEntry<Reader<'a>>;

/// The most references from a type to another that are followed, since they could form a cycle.
const MAX_TYPE_DEPTH: usize = 64;

/// The error for a local variable that does not fit in its frame. Without usable DWARF there is
/// none, and the overrun is a fault when it happens.
pub(super) fn overrun(object: &Object<'_>) -> Option<LinkError> {
    // Relocations can be ignored: each is relative to a section's start, and has its addend in place.
    let section =
        |id: gimli::SectionId| Ok::<_, ()>(Reader::new(object.data(id.name()), LittleEndian));
    let dwarf = gimli::Dwarf::load(section).ok()?;
    let mut headers = dwarf.units();
    while let Some(header) = headers.next().ok()? {
        let unit = dwarf.unit(header).ok()?;
        let mut entries = unit.entries();
        while let Some(entry) = entries.next_dfs().ok()? {
            if let Some(error) = variable_overrun(unit.unit_ref(&dwarf), entry) {
                return Some(error);
            }
        }
    }
    None
}

fn variable_overrun<'a>(unit: Unit<'a>, variable: &Entry<'a>) -> Option<LinkError> {
    let offset = frame_offset(unit, variable)?;
    // A variable of an inlined function has its name and type in another entry.
    let origin = follow(unit, variable, gimli::DW_AT_abstract_origin);
    let variable = origin.as_ref().unwrap_or(variable);
    let size = type_size(unit, follow(unit, variable, gimli::DW_AT_type)?)?;
    // LLVM counts upwards from the frame's lowest address, although it names r10 as the base.
    let frame_bytes =
        u64::try_from(offset).map_or(offset.unsigned_abs(), |at| at.saturating_add(size));
    if frame_bytes <= FRAME_BYTES as u64 {
        return None;
    }
    let name = unit.attr_string(variable.attr_value(gimli::DW_AT_name)?).ok()?;
    Some(LinkError::Frame { variable: printable(&name.to_string_lossy()), frame_bytes })
}

fn follow<'a>(unit: Unit<'a>, entry: &Entry<'a>, attribute: gimli::DwAt) -> Option<Entry<'a>> {
    let AttributeValue::UnitRef(offset) = entry.attr_value(attribute)? else { return None };
    unit.unit.entry(offset).ok()
}

/// Where a variable is, if all of it is in the stack frame at some time.
fn frame_offset<'a>(unit: Unit<'a>, variable: &Entry<'a>) -> Option<i64> {
    let in_frame = |Expression(mut bytes): Expression<Reader<'a>>| match Operation::parse(
        &mut bytes,
        unit.encoding(),
    )
    .ok()
    .filter(|_| bytes.is_empty())?
    {
        Operation::FrameOffset { offset } => Some(offset),
        Operation::RegisterOffset { register, offset, .. } => {
            (register.0 == u16::from(FRAME_POINTER)).then_some(offset)
        }
        _ => None,
    };
    let location = variable.attr_value(gimli::DW_AT_location)?;
    if let Some(expression) = location.exprloc_value() {
        return in_frame(expression);
    }
    let mut list = unit.attr_locations(location).ok()??;
    std::iter::from_fn(|| list.next().ok()?).find_map(|entry| in_frame(entry.data))
}

fn type_size<'a>(unit: Unit<'a>, mut entry: Entry<'a>) -> Option<u64> {
    let number = |entry: &Entry<'a>, attribute| entry.attr_value(attribute)?.udata_value();
    let mut elements = 1u64;
    for _ in 0..MAX_TYPE_DEPTH {
        let pointer_size = (entry.tag() == gimli::DW_TAG_pointer_type).then_some(8);
        if let Some(size) = number(&entry, gimli::DW_AT_byte_size).or(pointer_size) {
            return Some(elements.saturating_mul(size));
        }
        if entry.tag() == gimli::DW_TAG_array_type {
            let mut tree = unit.unit.entries_tree(Some(entry.offset())).ok()?;
            let mut dimensions = tree.root().ok()?.children();
            while let Some(dimension) = dimensions.next().ok()? {
                elements = elements.saturating_mul(number(dimension.entry(), gimli::DW_AT_count)?);
            }
        }
        entry = follow(unit, &entry, gimli::DW_AT_type)?;
    }
    None
}
