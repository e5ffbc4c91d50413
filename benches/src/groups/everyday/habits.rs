//! The blocking habits, each written once for every type of file.

use std::fs;
use std::io::{self, BufRead, BufReader, BufWriter, SeekFrom, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;

use super::comparison::Checksum;
use super::file::{Ended, File, Job, MAX_LEN, Mode, RustFile, on_threads};
use super::setup::SMALL_FILE;

const PAGE: usize = 4096;

/// Does `job.count` operations that each open a file. Each file is closed before the next opens.
fn each_file<F>(job: &Job, mut work: impl FnMut(u64, &mut Checksum) -> Result<F>) -> Ended<F> {
    let mut checksum = Checksum::default();
    (1..job.count).try_for_each(|number| work(number, &mut checksum).map(drop))?;
    let last = work(0, &mut checksum)?;
    Ok((checksum, last))
}

/// Opens the job's file, and does `job.count` operations on it.
fn one_file<F: File>(
    job: &Job,
    mode: Mode,
    mut work: impl FnMut(&mut F, u64, &mut Checksum) -> Result<()>,
) -> Ended<F> {
    let (mut checksum, mut file) = (Checksum::default(), job.open(mode)?);
    (0..job.count).try_for_each(|number| work(&mut file, number, &mut checksum))?;
    Ok((checksum, file))
}

fn read_randomly(
    job: &Job,
    file: &impl File,
    len: usize,
    count: u64,
    seed: u64,
) -> Result<Checksum> {
    let (mut checksum, mut buffer) = (Checksum::default(), vec![0; len.min(job.size as usize)]);
    for offset in job.offsets(buffer.len(), seed).take(count as usize) {
        file.read_exact_at(&mut buffer, offset)?;
        checksum.add(&buffer);
    }
    Ok(checksum)
}

fn write_randomly(
    job: &Job,
    file: &impl File,
    len: usize,
    count: u64,
    seed: u64,
) -> io::Result<()> {
    let mut writes = (0..count).zip(job.offsets(len, seed));
    writes.try_for_each(|(number, offset)| {
        file.write_all_at(job.clients.payload(number, len), offset)
    })
}

/// An operation is a pass over the file.
pub fn lines<F: File>(job: &Job) -> Ended<F> {
    each_file(job, |_, checksum| {
        let (mut reader, mut line) = (BufReader::new(job.open::<F>(Mode::Read)?), String::new());
        while reader.read_line(&mut line)? > 0 {
            checksum.add(line.as_bytes());
            line.clear();
        }
        Ok(reader.into_inner())
    })
}

fn read_whole<F: File>(mut file: F, checksum: &mut Checksum) -> Result<F> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    checksum.add(&bytes);
    Ok(file)
}

pub fn small_files<F: File>(job: &Job) -> Ended<F> {
    each_file(job, |number, checksum| {
        let path = job.numbered(number % (job.size / SMALL_FILE));
        read_whole(F::open(job, &path, Mode::Read)?, checksum)
    })
}

/// Opens every small file, and reads from them at random.
pub fn many_open_files<F: File>(job: &Job) -> Ended<F> {
    let files = (0..job.size / SMALL_FILE).map(|n| F::open(job, &job.numbered(n), Mode::Read));
    let mut files = files.collect::<io::Result<Vec<F>>>()?;
    let (mut checksum, mut random, mut buffer) = (Checksum::default(), Rng::with_seed(0), [0; 64]);
    for _ in 0..job.count {
        files[random.usize(..files.len())].read_exact_at(&mut buffer, random.u64(..32))?;
        checksum.add(&buffer);
    }
    Ok((checksum, files.pop().context("no files")?))
}

/// Opens a large file for its first 16 bytes, as `file(1)` would.
pub fn read_header<F: File>(job: &Job) -> Ended<F> {
    each_file(job, |_, checksum| {
        let (mut file, mut header) = (job.open::<F>(Mode::Read)?, [0; 16]);
        file.read_exact(&mut header)?;
        checksum.add(&header);
        Ok(file)
    })
}

pub fn read_to_end<F: File>(job: &Job) -> Ended<F> {
    each_file(job, |_, checksum| read_whole(job.open(Mode::Read)?, checksum))
}

pub fn read_to_string<F: File>(job: &Job) -> Ended<F> {
    each_file(job, |_, checksum| {
        let (mut file, mut text) = (job.open::<F>(Mode::Read)?, String::new());
        file.read_to_string(&mut text)?;
        checksum.add(text.as_bytes());
        Ok(file)
    })
}

/// An operation is a pass over the file, `LEN` bytes at a time.
pub fn stream<F: File, const LEN: usize>(job: &Job) -> Ended<F> {
    let mut buffer = vec![0; LEN];
    each_file(job, |_, checksum| {
        let mut file = job.open::<F>(Mode::Read)?;
        for offset in (0..job.size).step_by(LEN) {
            let piece = &mut buffer[..LEN.min((job.size - offset) as usize)];
            file.read_exact(piece)?;
            checksum.add(piece);
        }
        Ok(file)
    })
}

pub fn seek_then_read<F: File>(job: &Job) -> Ended<F> {
    let (mut random, mut buffer) = (Rng::with_seed(0), [0; 300]);
    one_file(job, Mode::Read, |file: &mut F, _, checksum| {
        file.seek(SeekFrom::Start(random.u64(..job.size - buffer.len() as u64)))?;
        file.read_exact(&mut buffer)?;
        checksum.add(&buffer);
        Ok(())
    })
}

pub fn random_reads<F: File, const LEN: usize>(job: &Job) -> Ended<F> {
    let file = job.open(Mode::Read)?;
    Ok((read_randomly(job, &file, LEN, job.count, 0)?, file))
}

/// Threads share one handle.
pub fn four_threads<F: File>(job: &Job) -> Ended<F> {
    let file = job.open(Mode::Read)?;
    let reads = |thread| read_randomly(job, &file, PAGE, (job.count + thread) / 4, thread);
    Ok((on_threads(4, reads)?, file))
}

/// Two threads read one file, each through a connection and a handle of its own.
pub fn two_clients<F: File>(job: &Job) -> Ended<F> {
    let second = Job { runtime: &job.clients.runtimes[1], ..*job };
    let files: [F; 2] = [job.open(Mode::Read)?, second.open(Mode::Read)?];
    let checksum = on_threads(2, |thread| {
        read_randomly(job, &files[thread as usize], PAGE, (job.count + thread) / 2, thread)
    })?;
    let [first, _] = files;
    Ok((checksum, first))
}

pub fn metadata<F: RustFile>(job: &Job) -> Ended<F> {
    one_file(job, Mode::Read, |file: &mut F, _, checksum| {
        checksum.add_number(file.metadata()?.len());
        Ok(())
    })
}

/// Reads a page under a lock, as a database that processes share does.
pub fn lock_unlock<F: RustFile>(job: &Job) -> Ended<F> {
    let mut page = [0; PAGE];
    one_file(job, Mode::ReadWrite, |file: &mut F, number, checksum| {
        file.lock()?;
        file.read_exact_at(&mut page, number * PAGE as u64 % job.size)?;
        checksum.add(&page);
        Ok(file.unlock()?)
    })
}

/// Reads and rewrites a page ten times a second. The pauses are not counted.
pub fn occasional<F: File>(job: &Job) -> Ended<F> {
    let mut page = [0; PAGE];
    one_file(job, Mode::ReadWrite, |file: &mut F, number, checksum| {
        job.pause(Duration::from_millis(100));
        let offset = number * PAGE as u64 % job.size;
        file.read_exact_at(&mut page, offset)?;
        checksum.add(&page);
        Ok(file.write_all_at(job.clients.payload(number, PAGE), offset)?)
    })
}

/// Reads, changes and writes back 2 KiB pages, and then syncs.
pub fn update_pages<F: File>(job: &Job) -> Ended<F> {
    let (mut checksum, mut page) = (Checksum::default(), [0; 2048]);
    let file = job.open::<F>(Mode::ReadWrite)?;
    for (number, offset) in (0..job.count).zip(job.offsets(page.len(), 0)) {
        file.read_exact_at(&mut page, offset)?;
        checksum.add(&page);
        page[..8].copy_from_slice(&number.to_le_bytes());
        file.write_all_at(&page, offset)?;
    }
    file.sync_data()?;
    Ok((checksum, file))
}

/// With no sync.
pub fn overwrites<F: File, const LEN: usize>(job: &Job) -> Ended<F> {
    let file = job.open(Mode::ReadWrite)?;
    write_randomly(job, &file, LEN, job.count, 0)?;
    Ok((Checksum::default(), file))
}

/// Five times over: a long run of reads, and then a shorter one of writes.
pub fn read_write_phases<F: File>(job: &Job) -> Ended<F> {
    let (mut checksum, file) = (Checksum::default(), job.open(Mode::ReadWrite)?);
    for phase in 0..5 {
        checksum.merge(read_randomly(job, &file, 512, job.count.div_ceil(50) * 9, phase)?);
        write_randomly(job, &file, 512, job.count.div_ceil(50), !phase)?;
    }
    Ok((checksum, file))
}

/// Appends records, and after every tenth reads an earlier one.
pub fn log_read_back<F: File>(job: &Job) -> Ended<F> {
    let (mut random, mut record) = (Rng::with_seed(0), [0; 200]);
    one_file(job, Mode::ReadWrite, |file: &mut F, number, checksum| {
        file.write_all(job.clients.payload(number, record.len()))?;
        if number % 10 == 0 {
            file.read_exact_at(&mut record, random.u64(..=number) * 200)?;
            checksum.add(&record);
        }
        Ok(())
    })
}

pub fn append<F: File, const LEN: usize, const SYNCS: bool>(job: &Job) -> Ended<F> {
    one_file(job, Mode::Append, |file: &mut F, number, _| {
        file.write_all(job.clients.payload(number, LEN))?;
        Ok(if SYNCS { file.sync_data() } else { Ok(()) }?)
    })
}

/// Appends pages through a handle that could read too.
pub fn append_readable<F: File>(job: &Job) -> Ended<F> {
    one_file(job, Mode::ReadAppend, |file: &mut F, number, _| {
        Ok(file.write_all(job.clients.payload(number, PAGE))?)
    })
}

/// One handle appends, and another reads each record as it comes, as `tail -f` would.
pub fn append_followed<F: File>(job: &Job) -> Ended<F> {
    let (mut writer, mut record) = (job.open::<F>(Mode::Append)?, [0; 200]);
    one_file(job, Mode::Read, |reader: &mut F, number, checksum| {
        writer.write_all(job.clients.payload(number, record.len()))?;
        reader.read_exact(&mut record)?;
        checksum.add(&record);
        Ok(())
    })
}

/// Writes and syncs one record after another, round a file that has its full size already.
pub fn write_ahead_log<F: File>(job: &Job) -> Ended<F> {
    one_file(job, Mode::ReadWrite, |file: &mut F, number, _| {
        file.write_all_at(job.clients.payload(number, PAGE), number * PAGE as u64 % job.size)?;
        Ok(file.sync_data()?)
    })
}

/// Extends the file by 16 pages whenever the next page would not fit.
pub fn grow_by_set_len<F: File>(job: &Job) -> Ended<F> {
    one_file(job, Mode::ReadWrite, |file: &mut F, number, _| {
        if number % 16 == 0 {
            file.set_len((number + 16) * PAGE as u64)?;
        }
        Ok(file.write_all_at(job.clients.payload(number, PAGE), number * PAGE as u64)?)
    })
}

/// Writes a mebibyte at a time, and then syncs.
pub fn new_file<F: File>(job: &Job) -> Ended<F> {
    let (checksum, file) = one_file(job, Mode::Truncate, |file: &mut F, number, _| {
        Ok(file.write_all(job.clients.payload(number, MAX_LEN))?)
    })?;
    file.sync_all()?;
    Ok((checksum, file))
}

pub fn buffered_writer<F: File>(job: &Job) -> Ended<F> {
    let mut writer = BufWriter::new(job.open::<F>(Mode::Truncate)?);
    (0..job.count).try_for_each(|number| writer.write_all(job.clients.payload(number, 100)))?;
    Ok((Checksum::default(), writer.into_inner().map_err(io::IntoInnerError::into_error)?))
}

/// Between two of `std`'s files, `io::copy` uses `copy_file_range`.
pub fn copy<F: File>(job: &Job) -> Ended<F> {
    each_file(job, |_, checksum| {
        let mut target = F::open(job, &job.numbered(0), Mode::Truncate)?;
        checksum.add_number(io::copy(&mut job.open::<F>(Mode::Read)?, &mut target)?);
        Ok(target)
    })
}

/// Replaces one of a hundred files with a new one, as an editor saves.
pub fn create_rename<F: File, const SYNCS: bool>(job: &Job) -> Ended<F> {
    each_file(job, |number, _| {
        let mut file = job.open::<F>(Mode::Truncate)?;
        file.write_all(job.clients.payload(number, 3000))?;
        if SYNCS {
            file.sync_all()?;
        }
        fs::rename(job.path(), job.numbered(number % 100))?;
        Ok(file)
    })
}

/// Rewrites a small file in place, as `fs::write` does.
pub fn truncate_rewrite<F: File>(job: &Job) -> Ended<F> {
    each_file(job, |number, _| {
        let mut file = job.open::<F>(Mode::Truncate)?;
        file.write_all(job.clients.payload(number, 1000))?;
        Ok(file)
    })
}

/// Creates and unlinks a file, writes 128 KiB to it and reads them back.
pub fn temporary_files<F: File>(job: &Job) -> Ended<F> {
    each_file(job, |number, checksum| {
        let mut file = job.open::<F>(Mode::ReadWrite)?;
        fs::remove_file(job.path())?;
        (0..16).try_for_each(|piece| file.write_all(job.clients.payload(number + piece, 8192)))?;
        file.rewind()?;
        read_whole(file, checksum)
    })
}
