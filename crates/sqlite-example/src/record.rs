//! SQLite's record format: section 2.1 of <https://www.sqlite.org/fileformat2.html>.

use std::borrow::Cow;
use std::io;

use crate::damaged;

/// A row as it is stored.
#[derive(Clone, Debug)]
pub struct Record<'a>(pub(crate) Cow<'a, [u8]>);

/// One column's value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    /// `NULL`.
    Null,
    /// An integer.
    Integer(i64),
    /// A floating-point number.
    Real(f64),
    /// Text, which should be UTF-8. SQLite does not check that.
    Text(&'a [u8]),
    /// Bytes.
    Blob(&'a [u8]),
}

impl Record<'_> {
    /// A copy that borrows no buffer.
    pub fn into_owned(self) -> Record<'static> {
        Record(self.0.into_owned().into())
    }

    /// The stored values, in the order of the table's columns.
    ///
    /// What SQLite derives from the schema is not applied. So an `INTEGER PRIMARY KEY` is `Null`,
    /// a whole number in a `REAL` column is an `Integer`, and virtual columns and those added after
    /// the row was written are absent.
    pub fn values(&self) -> io::Result<Vec<Value<'_>>> {
        values(&self.0).ok_or_else(damaged)
    }
}

fn values(record: &[u8]) -> Option<Vec<Value<'_>>> {
    let (mut header, mut body) = record.split_at_checked(varint(&mut &*record)? as usize)?;
    varint(&mut header)?;
    let mut values = Vec::with_capacity(header.len());
    while !header.is_empty() {
        let mut take = |len: u64| body.split_off(..len as usize);
        values.push(match varint(&mut header)? {
            0 => Value::Null,
            serial @ 1..=6 => {
                Value::Integer(integer(take([1, 2, 3, 4, 6, 8][serial as usize - 1])?))
            }
            7 => Value::Real(f64::from_be_bytes(take(8)?.try_into().ok()?)),
            serial @ (8 | 9) => Value::Integer(serial as i64 - 8),
            10 | 11 => return None,
            serial if serial % 2 == 0 => Value::Blob(take((serial - 12) / 2)?),
            serial => Value::Text(take((serial - 13) / 2)?),
        });
    }
    Some(values)
}

/// A big-endian two's complement number of one to eight bytes.
fn integer(bytes: &[u8]) -> i64 {
    bytes[1..].iter().fold((bytes[0] as i8).into(), |value, &byte| value << 8 | i64::from(byte))
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for _ in 0..8 {
        let byte = *bytes.split_off_first()?;
        value = value << 7 | u64::from(byte & 0x7f);
        if byte < 0x80 {
            return Some(value);
        }
    }
    Some(value << 8 | u64::from(*bytes.split_off_first()?))
}
