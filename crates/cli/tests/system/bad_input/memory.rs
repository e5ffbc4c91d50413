//! PRP lists, and DMA memory that goes away.

use std::os::fd::AsFd;

use byway_client::host::iova;
use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::spec::{Command, Completion, PAGE, Status, nvm};
use byway_nvme::vfio_user as wire;
use byway_nvme::vfio_user::IntoBytes;
use rustix::fs::{FallocateFlags, MemfdFlags};

use super::*;
use crate::support::host::held;

on_every_controller![
    prp_lists_of_every_shape,
    bad_prp_lists_move_nothing,
    memory_that_goes_away_fails_its_host_alone,
    rings_that_go_away_fail_their_host_alone,
];

/// The data pointer for `pages`. A list starts `slot` entries into `lists`, and goes on in the
/// pages that follow.
fn prps(pages: &[u64], lists: &Span, mut slot: usize) -> [u64; 2] {
    if pages.len() <= 2 {
        return [pages[0], pages.get(1).copied().unwrap_or(0)];
    }
    let start = iova(lists) + 8 * slot as u64;
    for (index, page) in pages.iter().enumerate().skip(1) {
        if slot % 512 == 511 && index + 1 < pages.len() {
            // Skipping a page shows a walk that runs on instead of following the link.
            lists.view().write(8 * slot, &(iova(lists) + 8 * (slot as u64 + 513)));
            slot += 513;
        }
        lists.view().write(8 * slot, page);
        slot += 1;
    }
    [pages[0], start]
}

fn prp_lists_of_every_shape(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, mut pair) = fixture.connect()?;
    let (memory, lists) = (host.allocate(515 * PAGE)?, host.allocate(6 * PAGE)?);
    let shapes = [1, 2, 3, 4, 513, 514].into_iter().flat_map(|pages| {
        [(0, 0), (512, 0), (4, 100), (3584, 510), (512, 511)].map(|(at, slot)| (pages, at, slot))
    });
    for (seed, (count, offset, slot)) in (10..).zip(shapes) {
        let len = (count * PAGE - offset) / 512 * 512;
        // Backwards, so that no page continues the one before.
        let starts = (0..count).map(|n| (514 - n) * PAGE + if n == 0 { offset } else { 0 });
        let pages: Vec<u64> = starts.clone().map(|start| iova(&memory) + start as u64).collect();
        let pieces = starts.scan(0, |done, start| {
            let piece = (PAGE - start % PAGE).min(len - *done);
            *done += piece;
            Some((*done - piece, memory.slice(start, piece)))
        });
        lists.view().zero();
        let (dptr, data) = (prps(&pages, &lists, slot), bytes(seed, len as u64));
        let [write, read] = [nvm::WRITE, nvm::READ]
            .map(|opcode| Command { dptr, ..host.blocks(opcode, seed, len as u32 / 512) });

        pieces.clone().for_each(|(at, to)| to.view().copy_from(&data[at..][..to.view().len()]));
        let written = held(&memory);
        host.expect(&mut pair, write, Status::SUCCESS)?;
        patch(&mut fixture.model, seed * 512, &data);
        same(&host.read(&mut pair, seed * 512, len)?, &data)?;
        pieces.for_each(|(_, piece)| piece.view().zero());
        host.expect(&mut pair, read, Status::SUCCESS)?;
        same(&held(&memory), &written).context(format!("{count} pages, {offset}, slot {slot}"))?;
    }
    fixture.finish_with(host, pair)
}

fn bad_prp_lists_move_nothing(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, mut pair) = fixture.connect()?;
    let (page, list) = (iova(&host.allocate(PAGE)?), host.allocate(PAGE)?);
    let (start, last) = (iova(&list), iova(&list) + 4088);
    let write = host.blocks(nvm::WRITE, 0, 4 * 8);
    for (entries, second, status) in [
        ([page, page, page + 512], start, Status::PRP_OFFSET_INVALID),
        ([page, page, 0x1000], start, Status::DATA_TRANSFER_ERROR),
        ([page, page, u64::MAX - 4095], start, Status::DATA_TRANSFER_ERROR),
        ([page; 3], start + 4, Status::PRP_OFFSET_INVALID),
        ([page; 3], 0x1000, Status::DATA_TRANSFER_ERROR),
        ([page; 3], u64::MAX - 7, Status::DATA_TRANSFER_ERROR),
        // The last slot links to itself.
        ([page; 3], last, Status::PRP_OFFSET_INVALID),
    ] {
        list.view().write(0, &entries);
        list.view().write(4088, &last);
        host.expect(&mut pair, Command { dptr: [page, second], ..write }, status)?;
    }
    let two_pages = Command { dptr: [page, page + 8], ..host.blocks(nvm::WRITE, 0, 16) };
    host.expect(&mut pair, two_pages, Status::PRP_OFFSET_INVALID)?;

    // A list whose every entry is the list is legal, and ends with the transfer.
    list.view().write(0, &[start; 512]);
    let endless = Command { dptr: [start, start], ..host.blocks(nvm::WRITE, 0, 8192) };
    host.expect(&mut pair, endless, Status::SUCCESS)?;
    patch(&mut fixture.model, 0, &held(&list).repeat(1024));
    // Reading overwrites the list under the walk.
    host.call(
        &mut pair,
        Command { opcode: nvm::READ, ..endless.with_start(endless.start() + 8192) },
    )?;
    fixture.finish_with(host, pair)
}

/// Memory whose size is not sealed, mapped for the device alone at `at`.
fn map_unsealed(host: &mut Host, at: u64, size: u64, flags: u32) -> Result<std::os::fd::OwnedFd> {
    let fd = rustix::fs::memfd_create("unsealed", MemfdFlags::CLOEXEC)?;
    rustix::fs::ftruncate(&fd, size)?;
    let map = wire::DmaMap { argsz: 32, flags, offset: 0, iova: at, size };
    host.link.call(wire::DMA_MAP, map.as_bytes(), &[fd.as_fd()])?;
    Ok(fd)
}

const BOTH_WAYS: u32 = wire::DMA_READ | wire::DMA_WRITE;

/// The block medium has pinned the pages, and goes on using them when the host has let them go.
fn either_way(completion: Completion) -> Result<()> {
    let status = completion.status();
    ensure!([Status::SUCCESS, Status::DATA_TRANSFER_ERROR].contains(&status), "{status}");
    Ok(())
}

fn memory_that_goes_away_fails_its_host_alone(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, mut pair) = fixture.connect()?;
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    for (round, at) in (0..12).zip((1 << 30..).step_by(1 << 30)) {
        let fd = map_unsealed(&mut host, at, 4 * MIB, BOTH_WAYS)?;
        let read = host.blocks(nvm::READ, 0, 2048);
        for slot in 0..32 {
            pair.push(read.with_buffer(at + slot % 4 * MIB, MIB as u32));
        }
        host.ring_sq(pair.id, pair.tail())?;
        // The rest are in flight, or about to be.
        host.complete(&mut pair)?;
        let unmap = wire::DmaUnmap { argsz: 24, flags: 0, iova: at, size: 4 * MIB };
        match round % 3 {
            0 => {
                host.link.call(wire::DMA_UNMAP, unmap.as_bytes(), &[])?;
                // From the reply on, the device leaves the memory alone.
                rustix::fs::fallocate(&fd, punch, 0, 4 * MIB)?;
            }
            1 => rustix::fs::ftruncate(&fd, 0)?,
            _ => rustix::fs::fallocate(&fd, punch, 0, 4 * MIB)?,
        }
        for _ in 1..32 {
            either_way(host.complete(&mut pair)?)?;
        }
        if round % 3 == 0 {
            same(&held(&SharedMemory::map(&fd, 0, 4 << 20)?.into()), &vec![0; 4 << 20])?;
        }
        let next = read.with_buffer(at, MIB as u32);
        match round % 3 {
            0 => host.expect(&mut pair, next, Status::DATA_TRANSFER_ERROR).map(drop)?,
            1 => either_way(host.call(&mut pair, next)?)?,
            _ => host.expect(&mut pair, next, Status::SUCCESS).map(drop)?,
        }
    }

    let (at, write) = (1 << 40, host.blocks(nvm::WRITE, 0, 8));
    rustix::fs::ftruncate(map_unsealed(&mut host, at, MIB, BOTH_WAYS)?, 0)?;
    either_way(host.call(&mut pair, write.with_buffer(at, 4096))?)?;
    // What that write covers is now undefined, so write it again.
    host.write(&mut pair, 0, &fixture.model[..4096])?;
    // The device keeps to the direction that memory was mapped for.
    for (at, flags, opcode) in
        [(2 << 40, wire::DMA_READ, nvm::READ), (3 << 40, wire::DMA_WRITE, nvm::WRITE)]
    {
        map_unsealed(&mut host, at, MIB, flags)?;
        let command = Command { opcode, ..write.with_buffer(at, 4096) };
        host.expect(&mut pair, command, Status::DATA_TRANSFER_ERROR)?;
    }
    fixture.finish_with(host, pair)
}

fn rings_that_go_away_fail_their_host_alone(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, pair) = fixture.connect()?;
    for (id, at) in [(2, 1 << 30), (3, 2 << 30)] {
        let fd = map_unsealed(&mut host, at, MIB, BOTH_WAYS)?;
        host.admin(Command::create_cq(id, 64, at, None), Status::SUCCESS)?;
        host.admin(Command::create_sq(id, 64, at + 4096, id), Status::SUCCESS)?;
        if id == 3 {
            let unmap = wire::DmaUnmap { argsz: 24, flags: 0, iova: at, size: MIB };
            host.link.call(wire::DMA_UNMAP, unmap.as_bytes(), &[])?;
        }
        rustix::fs::ftruncate(&fd, 0)?;
        let errors = |host: &mut Host| host.log(1).map(|log| u64::from(log[0]));
        let before = errors(&mut host)?;
        host.ring_sq(id, 10)?;
        eventually("the lost commands fail", || Ok(errors(&mut host)? == before + 10))?;
    }
    fixture.finish_with(host, pair)
}
