//! Transfers on a file in RAM through a real ring, with chosen completions replaced.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use super::*;
use crate::Event;
use crate::Medium;

const SECTOR: usize = 512;
const SIZE: usize = 16 * SECTOR;

struct Plain(Span, DmaMappings);

impl Buffer for Plain {
    fn mapping(&self) -> &Span {
        &self.0
    }
    fn range(&self) -> Range<usize> {
        0..self.0.view().len()
    }
    fn dma_mappings(&self) -> &DmaMappings {
        &self.1
    }
    fn is_lost(&self) -> bool {
        false
    }
}

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + seed) % 251) as u8 + 1).collect()
}

fn memory(bytes: &[u8]) -> Span {
    let memory = Span::from(SharedMemory::private(SIZE).unwrap()).slice(0, bytes.len());
    memory.view().copy_from(bytes);
    memory
}

fn contents(memory: &Span) -> Vec<u8> {
    let mut bytes = vec![0; memory.view().len()];
    memory.view().copy_to(&mut bytes);
    bytes
}

struct Fixture {
    image: File,
    transfers: Transfers<Plain>,
}

impl Fixture {
    fn new() -> Self {
        let image = File::from(SharedMemory::create("image", SIZE).unwrap().1);
        image.write_all_at(&pattern(0, SIZE), 0).unwrap();
        let (fd, align) = (image.try_clone().unwrap().into(), SECTOR);
        let medium = Medium::Block { fd, start: 0, align, write_align: align, nvme_path: None };
        Self { image, transfers: transfers_for(&[medium]) }
    }

    fn stored(&self) -> Vec<u8> {
        let mut bytes = vec![0; SIZE];
        self.image.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    fn start(&mut self, key: usize, op: Op, extents: &[(Option<u64>, usize)], buffer: &Span) {
        let extents = extents.iter().map(|&(address, len)| Extent { address, len }).collect();
        let buffers = vec![Plain(buffer.clone(), DmaMappings::default())];
        let request = Request { medium: 0, op, extents, buffers };
        assert_eq!(self.transfers.start(key, request), None);
    }

    /// Runs until a transfer ends. `replace` gets each I/O's identifier and result, and gives the
    /// result to report.
    fn finish(&mut self, mut replace: impl FnMut(u32, i32) -> i32) -> (usize, Result<(), Errno>) {
        loop {
            self.transfers.ring.submit();
            let Some(completion) = self.transfers.ring.pop() else {
                self.transfers.ring.wait(None);
                continue;
            };
            let Event::Io(io) = Event::of(&completion) else { panic!("nothing is watched") };
            let result = match completion.result() {
                timeout if timeout == -libc::ETIME => timeout,
                result => replace(io, result),
            };
            if let Some(ended) = self.transfers.on_completion(io, result) {
                return ended;
            }
        }
    }
}

fn transfers_for<B: Buffer>(media: &[Medium]) -> Transfers<B> {
    let mut transfers = Transfers::new().unwrap();
    for (index, medium) in media.iter().enumerate() {
        transfers.set_backend(index, Backend::new(medium).unwrap());
    }
    transfers
}

#[test]
fn eagain_and_eintr_are_resubmitted() {
    for errno in [libc::EAGAIN, libc::EINTR] {
        for op in [Op::Read, Op::Write, Op::Flush] {
            let (mut fixture, data) = (Fixture::new(), pattern(7, SIZE));
            let (image, buffer) = (fixture.image.try_clone().unwrap(), memory(&data));
            fixture.start(9, op, &[(Some(0), SIZE)][..usize::from(op != Op::Flush)], &buffer);
            let mut attempts = 0;
            let ended = fixture.finish(|_, result| {
                attempts += 1;
                if attempts > 3 {
                    return result;
                }
                // A refused I/O has moved nothing.
                image.write_all_at(&pattern(0, SIZE), 0).unwrap();
                buffer.view().copy_from(&data);
                -errno
            });
            assert_eq!((ended, attempts), ((9, Ok(())), 4), "{op:?}");
            assert_eq!(fixture.stored() == contents(&buffer), op != Op::Flush, "{op:?}");
        }
    }
}

#[test]
fn a_medium_that_stays_busy_is_retried_slowly_and_delays_nothing_else() {
    let (mut fixture, buffer) = (Fixture::new(), memory(&[0; SECTOR]));
    let (started, mut refusals) = (Instant::now(), 0);
    fixture.start(1, Op::Flush, &[], &buffer);
    while started.elapsed() < Duration::from_millis(200) || refusals < 2 {
        fixture.start(2, Op::Read, &[(Some(0), SECTOR)], &buffer);
        let ended = fixture.finish(|io, result| {
            refusals += u128::from(io == 0);
            if io == 0 { -libc::EAGAIN } else { result }
        });
        assert_eq!(ended, (2, Ok(())));
    }
    assert!(refusals <= 5 + started.elapsed().as_millis() / 50, "{refusals} attempts");
    assert_eq!(fixture.finish(|_, result| result), (1, Ok(())));
}

#[test]
fn a_short_transfer_continues_where_it_stopped() {
    for op in [Op::Read, Op::Write] {
        let (mut fixture, buffer) = (Fixture::new(), memory(&pattern(7, 3 * SECTOR)));
        fixture.start(0, op, &[(Some(SECTOR as u64), 3 * SECTOR)], &buffer);
        let mut asked = Vec::new();
        let ended = fixture.finish(|_, result| {
            asked.push(result);
            SECTOR as i32
        });
        assert_eq!((ended.1, asked), (Ok(()), vec![1536, 1024, 512]));
        let seed = if op == Op::Read { SECTOR } else { 7 };
        assert_eq!(fixture.stored()[SECTOR..4 * SECTOR], pattern(seed, 3 * SECTOR));
        assert_eq!(contents(&buffer), pattern(seed, 3 * SECTOR));
    }
}

#[test]
fn other_errors_and_the_mediums_end_are_final() {
    let (mut fixture, buffer) = (Fixture::new(), memory(&[0; 2 * SECTOR]));
    fixture.start(0, Op::Flush, &[], &buffer);
    let mut results = [-libc::ENOSPC].into_iter();
    assert_eq!(fixture.finish(|_, _| results.next().unwrap()).1, Err(Errno::IO));
    fixture.start(0, Op::Read, &[(Some((SIZE - SECTOR) as u64), 2 * SECTOR)], &buffer);
    assert_eq!(fixture.finish(|_, result| result).1, Err(Errno::IO));
}

#[test]
fn parts_of_sectors_and_holes_move_exactly_their_bytes() {
    let (mut fixture, mut model, data) = (Fixture::new(), pattern(0, SIZE), pattern(7, 1000));
    fixture.start(0, Op::Write, &[(Some(4000), 96), (Some(1024), 904)], &memory(&data));
    assert_eq!(fixture.finish(|_, result| result).1, Ok(()));
    model[4000..4096].copy_from_slice(&data[..96]);
    model[1024..1928].copy_from_slice(&data[96..]);
    assert_eq!(fixture.stored(), model);

    let buffer = memory(&[0xff; 700]);
    fixture.start(0, Op::Read, &[(None, 100), (Some(1024), 512), (None, 30)], &buffer);
    assert_eq!(fixture.finish(|_, result| result).1, Ok(()));
    assert_eq!(contents(&buffer), [&[0; 100], &model[1024..1536], &[0; 30], &[0xff; 58]].concat());
}

#[test]
fn a_medium_that_is_full_leaves_room_on_another() {
    let mut fixture = Fixture::new();
    let medium = || {
        let (fd, align) = (fixture.image.try_clone().unwrap().into(), SECTOR);
        Medium::Block { fd, start: 0, align, write_align: align, nvme_path: None }
    };
    fixture.transfers = transfers_for(&[medium(), medium()]);
    let buffer = memory(&[0; SECTOR]);
    for key in 0..MAX_TRANSFERS {
        fixture.start(key, Op::Read, &[(Some(0), SECTOR)], &buffer);
    }
    assert!(fixture.transfers.is_full(0) && !fixture.transfers.is_full(1));
    for _ in 0..MAX_TRANSFERS {
        assert_eq!(fixture.finish(|_, result| result).1, Ok(()));
        assert!(!fixture.transfers.is_full(0));
    }
}
