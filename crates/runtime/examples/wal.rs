//! A write-ahead log. Each run replays the records so far, and then commits its arguments.
//!
//! `cargo run --release -p byway --example wal -- LOG first second`
//!
//! The log's blocks are written beforehand, so a commit is an overwrite and a flush of the device,
//! with no work for the file system. It is for one writer at a time.

use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;

const SIGNATURE: &[u8; 8] = b"bywayWL1";
const SEGMENT: u64 = 1 << 20;
/// A record starts with its length and a checksum of that length and its bytes.
const HEADER: usize = 8;

fn header(record: &[u8]) -> [u8; HEADER] {
    let len = (record.len() as u32).to_le_bytes();
    let checksum = crc32fast::hash(&[&len, record].concat());
    (u64::from(checksum) << 32 | record.len() as u64).to_le_bytes()
}

struct Log {
    file: byway::File,
    end: u64,
    room: u64,
}

impl Log {
    /// Shows `replay` each record, up to the first that is not whole.
    fn open(file: byway::File, mut replay: impl FnMut(&[u8])) -> io::Result<Self> {
        if file.metadata()?.len() == 0 {
            file.write_all_at(SIGNATURE, 0)?;
        }
        let (mut reader, mut found) = (BufReader::new(&file), [0; HEADER]);
        if reader.read_exact(&mut found).is_err() || found != *SIGNATURE {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "this file is not a log"));
        }
        let (mut end, room) = (SIGNATURE.len() as u64, file.metadata()?.len());
        while end + HEADER as u64 <= room {
            reader.read_exact(&mut found)?;
            let (len, mut record) = (u64::from_le_bytes(found) & 0xffff_ffff, Vec::new());
            reader.by_ref().take(len).read_to_end(&mut record)?;
            if header(&record) != found {
                break;
            }
            replay(&record);
            end += HEADER as u64 + len;
        }
        Ok(Self { file, end, room })
    }

    /// Returns once the record is durable.
    fn commit(&mut self, record: &[u8]) -> io::Result<()> {
        let end = self.end + (HEADER + record.len()) as u64;
        if end > self.room {
            self.room = end.next_multiple_of(SEGMENT);
            self.file.preallocate_written(self.room)?;
        }
        self.file.write_all_at(&[&header(record), record].concat(), self.end)?;
        self.file.sync_data()?;
        self.end = end;
        Ok(())
    }
}

fn main() -> io::Result<()> {
    let mut args = std::env::args_os().skip(1);
    let path = std::env::current_dir()?.join(args.next().ok_or(io::Error::other("name the log"))?);
    let file = byway::Runtime::new()?.options().read(true).write(true).create(true).open(&path)?;
    // A new file's name is durable only once its folder is.
    std::fs::File::open(path.parent().unwrap_or(&path))?.sync_all()?;
    let mut log = Log::open(file, |record| println!("replayed {}", record.escape_ascii()))?;
    args.try_for_each(|record| log.commit(record.as_encoded_bytes()))?;
    println!("the log ends at byte {}; route: {}", log.end, log.file.route());
    Ok(())
}
