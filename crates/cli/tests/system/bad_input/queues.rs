//! Doorbells, full rings and the commands that make queues.

use std::time::Duration;

use byway_client::host::iova;
use byway_nvme::registers::{ASQ, CC_ENABLE, CC_ENTRY_SIZES, CSTS_FATAL, CSTS_READY};
use byway_nvme::spec::{Command, Status, admin, log, nvm};
use byway_nvme::vfio_user::IntoBytes;

use super::*;
use crate::support::host::{await_interrupt, held};

on_every_controller![
    the_smallest_queues_wrap,
    a_full_completion_queue_holds_commands_back,
    a_bad_doorbell_stops_its_queue_alone,
    a_broken_admin_queue_is_mended_by_a_reset,
    bad_queues_are_not_made,
];

/// Long enough for the poller to fall asleep, and to have served what it was going to.
const PAUSE: Duration = Duration::from_millis(60);

fn the_smallest_queues_wrap(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, _) = fixture.connect()?;
    let (mut pair, page) = (host.pair(2, 2)?, host.allocate(4096)?);
    for block in 0..301 {
        let read = Command { dptr: [iova(&page), 0], ..host.blocks(nvm::READ, block, 1) };
        let done = host.call(&mut pair, read)?;
        assert_eq!((done.status(), u32::from(done.sq_head)), (Status::SUCCESS, pair.tail()));
        same(&held(&page)[..512], &fixture.model[block as usize * 512..][..512])?;
    }
    std::thread::sleep(PAUSE);
    ensure!(pair.pop().is_none(), "a completion too many");
    fixture.finish_with(host, pair)
}

fn a_full_completion_queue_holds_commands_back(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, _) = fixture.connect()?;
    let (mut pair, interrupt) = (host.pair(2, 4)?, host.interrupt(2)?);
    let page = host.allocate(4096)?;
    let read = Command { dptr: [iova(&page), 0], ..host.blocks(nvm::READ, 0, 8) };
    let mut cids = Vec::new();
    (0..3).try_for_each(|_| host.submit(&mut pair, read).map(drop))?;
    for _ in 0..3 {
        cids.push(pair.wait()?.cid);
    }
    // The device has not been told that those were taken.
    (0..3).try_for_each(|_| host.submit(&mut pair, read).map(drop))?;
    for head in 1..=3 {
        std::thread::sleep(PAUSE);
        ensure!(pair.pop().is_none(), "a completion with no room for it");
        fixture.check_bystander()?;
        let _ = rustix::io::read(&interrupt, &mut [0; 8]);
        host.ring_cq(pair.id, head)?;
        await_interrupt(&interrupt)?;
        cids.push(pair.pop().context("an interrupt came before its completion")?.cid);
    }
    cids.sort();
    assert_eq!(cids, [1, 2, 3, 4, 5, 6]);
    host.ring_cq(pair.id, pair.head())?;
    fixture.finish_with(host, pair)
}

fn a_bad_doorbell_stops_its_queue_alone(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, mut good) = fixture.connect()?;
    let flush = host.blocks(nvm::FLUSH, 0, 1);
    for (is_completion, value) in [(false, 2), (false, u32::MAX), (true, 2), (true, u32::MAX)] {
        let mut pair = host.pair(2, 2)?;
        let request = host.with_admin(|h, q| h.submit(q, Command::new(admin::ASYNC_EVENT, 0)))?;
        if is_completion {
            // The head matters once the device needs room.
            host.call(&mut pair, flush)?;
            host.ring_cq(2, value)?;
            host.submit(&mut pair, flush)?;
        } else {
            host.ring_sq(2, value)?;
        }
        let mut event = None;
        eventually("the host is told", || {
            host.state()?;
            event = host.admin.as_mut().and_then(Pair::pop);
            Ok(event.is_some())
        })?;
        // An error, Invalid Doorbell Write Value, with more in the error log.
        assert_eq!(event.map(|event| (event.cid, event.result)), Some((request, 0x01_01_00)));
        assert_eq!(host.log(log::ERRORS)?[8..12], [0xff; 4]);
        host.expect(&mut good, flush, Status::SUCCESS)?;
        ensure!(pair.pop().is_none(), "a stopped queue completed a command");
        for opcode in [admin::DELETE_SQ, admin::DELETE_CQ] {
            host.admin(Command { cdw10: 2, ..Command::new(opcode, 0) }, Status::SUCCESS)?;
        }
    }
    fixture.finish_with(host, good)
}

fn a_broken_admin_queue_is_mended_by_a_reset(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, _) = fixture.connect()?;
    for value in [16, u32::MAX] {
        host.ring_sq(0, value)?;
        eventually("the controller fails", || Ok(host.state()? == CSTS_READY | CSTS_FATAL))?;
        fixture.check_bystander()?;
        host.configure(0)?;
        assert_eq!(host.state()?, 0);
        // Doorbells mean nothing while it is disabled.
        for id in 0..3 {
            host.ring_sq(id, 5)?;
            host.ring_cq(id, value)?;
            host.link.write_register(0x1000 + 8 * u64::from(id), value.as_bytes())?;
        }
        host.enable()?;
    }
    // An unknown page size, command set or arbitration, and a ring that is nowhere.
    for (bad, ring) in [(1 << 7, None), (1 << 4, None), (1 << 11, None), (0, Some(0x1000u64))] {
        host.configure(0)?;
        ring.map(|ring| host.link.write_register(ASQ, ring.as_bytes())).transpose()?;
        host.configure(CC_ENTRY_SIZES | CC_ENABLE | bad)?;
        assert_eq!(host.state()?, CSTS_FATAL);
    }
    host.configure(0)?;
    host.enable()?;
    let pair = host.pair(1, 8)?;
    fixture.finish_with(host, pair)
}

fn bad_queues_are_not_made(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, pair) = fixture.connect()?;
    let at = iova(&host.allocate(4096)?);
    let (cq, sq) = (Command::create_cq, Command::create_sq);
    let delete = |opcode, cdw10| Command { cdw10, ..Command::new(opcode, 0) };
    for (command, status) in [
        (cq(0, 8, at, None), Status::INVALID_QUEUE_IDENTIFIER),
        (cq(1, 8, at, None), Status::INVALID_QUEUE_IDENTIFIER),
        (cq(0xffff, 8, at, None), Status::INVALID_QUEUE_IDENTIFIER),
        (cq(2, 1, at, None), Status::INVALID_QUEUE_SIZE),
        (cq(2, 0x1_0000, at, None), Status::INVALID_QUEUE_SIZE),
        (cq(2, 8, at, Some(0xffff)), Status::INVALID_INTERRUPT_VECTOR),
        (cq(2, 8, at + 16, None), Status::PRP_OFFSET_INVALID),
        (cq(2, 8, 0x1000, None), Status::INVALID_FIELD),
        (cq(2, 16384, u64::MAX - 4095, None), Status::INVALID_FIELD),
        (Command { cdw11: 0, ..cq(2, 8, at, None) }, Status::INVALID_FIELD),
        (sq(1, 8, at, 1), Status::INVALID_QUEUE_IDENTIFIER),
        (sq(2, 8, at, 0), Status::INVALID_QUEUE_IDENTIFIER),
        (sq(2, 8, at, 2), Status::COMPLETION_QUEUE_INVALID),
        (sq(2, 16384, at, 1), Status::INVALID_FIELD),
        (delete(admin::DELETE_SQ, 0), Status::INVALID_QUEUE_IDENTIFIER),
        (delete(admin::DELETE_SQ, 2), Status::INVALID_QUEUE_IDENTIFIER),
        (delete(admin::DELETE_CQ, 0), Status::INVALID_QUEUE_IDENTIFIER),
        (delete(admin::DELETE_CQ, 1), Status::INVALID_QUEUE_DELETION),
        (delete(0x7f, 0), Status::INVALID_OPCODE),
        (delete(admin::IDENTIFY, 1), Status::DATA_TRANSFER_ERROR),
    ] {
        host.admin(command, status)?;
    }
    fixture.finish_with(host, pair)
}
