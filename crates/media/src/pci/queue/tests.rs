use byway_nvme::memory::SharedMemory;
use byway_nvme::ring::{DeviceCq, DeviceSq};

use super::*;

const IOVA: u64 = 1 << 32;
const LIMITS: Limits = Limits {
    namespace: 1,
    sectors: 1 << 20,
    sector_shift: 9,
    max_transfer_bytes: MAX_TRANSFER as u32,
    queue_entries: 4,
    can_discard: true,
    stride: 0,
    bar_offset: 0,
    bar_bytes: 2 * PAGE,
    timeout: Duration::ZERO,
};

/// A queue, and the drive's ends of its rings.
struct Fixture {
    queue: DriveQueue,
    bar: Span,
    drive: Option<(DeviceSq, DeviceCq)>,
    finished: Vec<(u64, Status)>,
}

impl Fixture {
    fn new() -> Self {
        let memory = SharedMemory::private(DriveQueue::bytes(&LIMITS)).unwrap().into();
        let bar = SharedMemory::private(LIMITS.bar_bytes).unwrap().into();
        let queue = DriveQueue::new(LIMITS, memory, IOVA);
        let mut fixture = Self { queue, bar, drive: None, finished: Vec::new() };
        fixture.reset();
        fixture
    }

    fn reset(&mut self) {
        self.queue.stop();
        self.queue.start(&self.bar, 1);
        let memory = &self.queue.memory;
        let sq = DeviceSq::new(1, memory.slice(0, 4 * 64), self.bar.slice(PAGE + 8, 4));
        self.drive =
            Some((sq, DeviceCq::new(memory.slice(PAGE, 4 * 16), self.bar.slice(PAGE + 12, 4))));
    }

    /// Lets the queue run, then completes one command, and returns it with the pages that it names.
    fn step(&mut self, status: Status) -> Option<(Command, Vec<u64>)> {
        self.queue.reap(|tag, status| self.finished.push((tag, status)));
        self.queue.submit(|tag, status| self.finished.push((tag, status)));
        let (sq, cq) = self.drive.as_mut().unwrap();
        (cq.room(sq.pending().unwrap()).unwrap() > 0).then_some(())?;
        let command = sq.take();
        cq.reserve();
        cq.post(1, sq.head(), command.cid, status, 0);
        let [first, rest] = command.dptr;
        let count = (first % PAGE as u64 + command.block_count() * 512).div_ceil(PAGE as u64);
        let entry = |index: u64| self.queue.memory.view().read((rest - IOVA + index * 8) as usize);
        let pages = match count {
            1 | 2 => command.dptr[..count as usize].to_vec(),
            _ => [first].into_iter().chain((0..count - 1).map(entry)).collect(),
        };
        Some((command, pages))
    }
}

fn write(iova: u64, len: usize) -> Transfer {
    Transfer { action: Action::Write, offset: 1 << 20, len, iova }
}

#[test]
fn the_pieces_of_a_transfer_name_each_byte_once() {
    for start in [0, 4, 512, 4092].map(|skew| (1 << 33) + skew) {
        for len in [512, 4096, 4608, 8192, 12288, MAX_TRANSFER, 9 * MAX_TRANSFER + 512] {
            let mut fixture = Fixture::new();
            fixture.queue.push(write(start, len), 7);
            let mut done = 0;
            while let Some((command, pages)) = fixture.step(Status::SUCCESS) {
                assert_eq!(command.start() * 512, (1 << 20) + done);
                let end = done + command.block_count() * 512;
                for page in pages {
                    assert_eq!(page, start + done);
                    done = end.min(done + PAGE as u64 - page % PAGE as u64);
                }
            }
            assert_eq!((done, fixture.finished), (len as u64, vec![(7, Status::SUCCESS)]));
        }
    }
}

#[test]
fn one_failed_piece_fails_the_transfer_after_the_others_end() {
    let mut fixture = Fixture::new();
    fixture.queue.push(write(0, 2 * MAX_TRANSFER), 7);
    fixture.step(Status::WRITE_FAULT).unwrap();
    fixture.step(Status::SUCCESS).unwrap();
    assert_eq!(fixture.finished, []);
    assert!(fixture.step(Status::SUCCESS).is_none());
    assert_eq!(fixture.finished, [(7, Status::WRITE_FAULT)]);
}

#[test]
fn a_command_that_hangs_through_every_reset_fails() {
    let mut fixture = Fixture::new();
    fixture.queue.push(write(0, 512), 7);
    for _ in 0..ATTEMPTS {
        fixture.queue.submit(|_, _| panic!("it has attempts left"));
        assert_eq!(fixture.drive.as_ref().unwrap().0.pending(), Ok(1));
        fixture.reset();
    }
    assert!(fixture.step(Status::SUCCESS).is_none());
    assert_eq!(fixture.finished, [(7, Status::INTERNAL_ERROR)]);
}

#[test]
fn partial_sectors_and_sectors_past_the_end_never_reach_the_drive() {
    let mut fixture = Fixture::new();
    fixture.queue.push(write(0, 700), 1);
    fixture.queue.push(Transfer { offset: LIMITS.sectors * 512, ..write(0, 512) }, 2);
    assert!(fixture.step(Status::SUCCESS).is_none());
    assert_eq!(fixture.finished, [(1, Status::INTERNAL_ERROR), (2, Status::INTERNAL_ERROR)]);
}

#[test]
fn a_discards_range_starts_a_page_that_holds_nothing_else() {
    let mut fixture = Fixture::new();
    // These leave PRP lists in the pages of the first command identifiers.
    (0..3).for_each(|tag| fixture.queue.push(write(0, MAX_TRANSFER), tag));
    while fixture.step(Status::SUCCESS).is_some() {}
    let discard = Transfer { action: Action::Discard, ..write(0, 4096) };
    (0..3).for_each(|tag| fixture.queue.push(discard, tag));
    for _ in 0..3 {
        let at = fixture.step(Status::SUCCESS).unwrap().0.dptr[0];
        assert_eq!(at % PAGE as u64, 0);
        let ranges: [[u64; 2]; 256] = fixture.queue.memory.view().read((at - IOVA) as usize);
        assert_eq!((ranges[0], &ranges[1..]), ([8 << 32, 2048], &[[0; 2]; 255][..]));
    }
}
