//! What the NVMe specification asks of a controller.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use byway_client::host::iova;
use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::registers::{self as reg, CC_ENABLE, CC_ENTRY_SIZES};
use byway_nvme::spec::{Command, Status, admin, feature, log, nvm};
use byway_nvme::vfio_user as wire;
use byway_nvme::vfio_user::IntoBytes;

use super::*;
use crate::support::host::{Host, Pair, await_interrupt, held};
use crate::support::recorder::Recorder;

tests![
    identify_describes_the_disk,
    features_are_kept_until_a_reset,
    keep_alive_and_host_behavior_get_an_answer,
    logs_count_commands_and_errors,
    events_are_reported_masked_and_aborted,
    deallocated_blocks_read_as_zeros(ext4),
    deallocated_blocks_read_as_zeros(xfs_on_disk),
    discard_can_be_withheld,
    shadow_doorbells_wake_a_sleeping_poller,
    a_ring_may_span_several_regions,
    each_way_of_flushing_survives_a_power_cut,
    resets_drop_the_queues,
];

const OK: Status = Status::SUCCESS;

fn set(id: u8, cdw11: u32) -> Command {
    Command { cdw10: id.into(), cdw11, ..Command::new(admin::SET_FEATURES, 0) }
}

fn get(id: u8, select: u32, cdw11: u32) -> Command {
    Command { cdw10: select << 8 | u32::from(id), cdw11, ..Command::new(admin::GET_FEATURES, 0) }
}

fn identify_describes_the_disk() -> Result<()> {
    let served = Served::new(ext4(), &[])?;
    let mut host = served.disk.host()?;
    let (controller, namespace) = (host.identify(1, 0)?, host.identify(0, 1)?);
    assert_eq!(controller[24..64].trim_ascii_end(), b"Byway disk");
    assert_eq!(field(&controller, 80, 4), host.link.read_register(reg::VS, 4)?);
    assert_eq!(field(&controller, 516, 4), 1);
    assert!(controller[768..].starts_with(b"nqn.2014-08.org.nvmexpress:uuid:"));
    assert_eq!((field(&namespace, 0, 8), namespace[130]), (SIZE / 512, 9));
    assert_eq!([field(&host.identify(2, 0)?, 0, 8), field(&host.identify(2, 1)?, 0, 8)], [1, 0]);
    assert_eq!(host.identify(3, 1)?[..2], [3, 16]);
    for (cdw10, nsid) in [(0, 0), (0, 2), (0, u32::MAX), (2, u32::MAX - 1), (3, 0)] {
        let command = Command { cdw10, ..Command::new(admin::IDENTIFY, nsid) };
        host.admin(command, Status::INVALID_NAMESPACE)?;
    }
    let unknown = Command { cdw10: 0x7f, ..Command::new(admin::IDENTIFY, 0) };
    host.admin(unknown, Status::INVALID_FIELD).map(drop)
}

fn features_are_kept_until_a_reset() -> Result<()> {
    let served = Served::new(ext4(), &[])?;
    let mut host = served.disk.host()?;
    // Each with the bits of dword 11 that choose among a feature's values.
    let settings = [
        (feature::ARBITRATION, 0, 0x0302_0107),
        (feature::POWER, 0, 0x20),
        (feature::TEMPERATURE, 0, 400),
        (feature::TEMPERATURE, 1 << 20, 1 << 20 | 200),
        (feature::ERROR_RECOVERY, 0, 30),
        (feature::WRITE_CACHE, 0, 0),
        (feature::COALESCING, 0, 0x0a05),
        (feature::VECTOR, 3, 1 << 16 | 3),
        (feature::WRITE_ATOMICITY, 0, 1),
        (feature::EVENTS, 0, 0x1f),
    ];
    settings.iter().try_for_each(|(id, _, value)| host.admin(set(*id, *value), OK).map(drop))?;
    for (id, which, value) in settings {
        assert_eq!(host.admin(get(id, 0, which), OK)?, value, "{id}");
        assert_ne!(host.admin(get(id, 1, which), OK)?, value, "{id}");
        assert_eq!(host.admin(get(id, 3, which), OK)? & 0b101, 0b100, "{id}");
    }
    let queues_z = host.admin(set(feature::QUEUES, 0x3_0003), OK)? as u16;
    host.pair(queues_z + 1, 2)?;
    let saved = Command { cdw10: 1 << 31 | 1, ..set(0, 0) };
    for (command, status) in [
        (set(feature::QUEUES, 0), Status::SEQUENCE_ERROR),
        (set(feature::POWER, 1), Status::INVALID_FIELD),
        (set(feature::TEMPERATURE, 1 << 16), Status::INVALID_FIELD),
        (set(feature::VECTOR, 0xffff), Status::INVALID_FIELD),
        (set(0x7f, 0), Status::INVALID_FIELD),
        (get(feature::POWER, 4, 0), Status::INVALID_FIELD),
        (saved, Status::FEATURE_NOT_SAVEABLE),
    ] {
        host.admin(command, status)?;
    }
    host.configure(0)?;
    host.enable()?;
    host.admin(set(feature::QUEUES, 0xffff), Status::INVALID_FIELD)?;
    for (id, which, _) in settings {
        assert_eq!(host.admin(get(id, 0, which), OK)?, host.admin(get(id, 1, which), OK)?, "{id}");
    }
    Ok(())
}

fn keep_alive_and_host_behavior_get_an_answer() -> Result<()> {
    let served = Served::new(ext4(), &[])?;
    let mut host = served.disk.host()?;
    assert_eq!(host.admin(get(feature::KEEP_ALIVE, 0, 0), OK)?, 0);
    host.admin(set(feature::KEEP_ALIVE, 10_000), OK)?;
    assert_eq!(host.admin(get(feature::KEEP_ALIVE, 0, 0), OK)?, 10_000);
    host.admin(Command::new(admin::KEEP_ALIVE, 0), OK)?;

    let page = host.allocate(4096)?;
    let behave = Command { dptr: [iova(&page), 0], ..set(feature::HOST_BEHAVIOR, 0) };
    for (retry, status, kept) in [(1u8, OK, 1), (2, Status::INVALID_FIELD, 1), (0, OK, 0)] {
        page.view().write(0, &retry);
        host.admin(behave, status)?;
        assert_eq!(host.fetch(get(feature::HOST_BEHAVIOR, 0, 0))?[0], kept);
    }
    Ok(())
}

fn logs_count_commands_and_errors() -> Result<()> {
    let served = Served::new(ext4(), &[])?;
    let mut host = served.disk.host()?;
    let mut pair = host.pair(1, 8)?;
    (0..3).try_for_each(|_| host.read(&mut pair, 0, 512_000).map(drop))?;
    host.write(&mut pair, 0, &served.model[..512])?;
    let failed = host.call(&mut pair, Command::new(0x7f, 1))?;
    host.configure(0)?;
    host.enable()?;

    let health = host.log(log::HEALTH)?;
    // Thousands of sectors read and written, reads, writes, media errors, errors.
    assert_eq!([32, 48, 64, 80, 160, 176].map(|at| field(&health, at, 8)), [3, 1, 3, 1, 0, 1]);
    let errors = host.log(log::ERRORS)?;
    assert_eq!([0, 8, 10, 12, 64].map(|at| field(&errors, at, 2)), [1, 1, failed.cid.into(), 2, 0]);
    assert_eq!(host.log(log::FIRMWARE)?[8..16], host.identify(1, 0)?[64..72]);
    let effects = host.log(log::EFFECTS)?;
    assert_eq!([0, 1, 2, 5, 8, 9].map(|opcode| effects[1024 + 4 * opcode]), [1, 3, 1, 0, 3, 3]);

    let part = |id: u8, cdw12| Command {
        cdw10: 1 << 16 | u32::from(id),
        cdw12,
        ..Command::new(admin::GET_LOG_PAGE, 0)
    };
    assert_eq!(host.fetch(part(log::HEALTH, 64))?[..24], [&health[64..72], &[0; 16]].concat());
    host.admin(part(log::HEALTH, 2), Status::INVALID_FIELD)?;
    host.admin(part(log::HEALTH, 516), Status::INVALID_FIELD)?;
    host.admin(Command { cdw11: 0xffff, ..part(log::HEALTH, 0) }, Status::INVALID_FIELD)?;
    host.admin(part(0x7f, 0), Status::INVALID_LOG_PAGE).map(drop)
}

/// Sends an admin command, and returns the identifier, status and result of one other that ends.
fn with_one_more(host: &mut Host, command: Command) -> Result<(u16, Status, u64)> {
    host.with_admin(|host, queue| {
        let cid = host.submit(queue, command)?;
        let mut both = [host.complete(queue)?, host.complete(queue)?];
        both.sort_by_key(|done| done.cid != cid);
        assert_eq!((both[0].cid, both[0].status(), both[0].result), (cid, OK, 0));
        Ok((both[1].cid, both[1].status(), both[1].result))
    })
}

fn events_are_reported_masked_and_aborted() -> Result<()> {
    let served = Served::new(ext4(), &[])?;
    let mut host = served.disk.guest()?;
    let (request, interrupt) = (Command::new(admin::ASYNC_EVENT, 0), host.interrupt(0)?);
    let requests =
        (0..=host.identify(1, 0)?[259]).map(|_| host.with_admin(|h, q| h.submit(q, request)));
    let requests = requests.collect::<Result<Vec<_>>>()?;
    host.admin(request, Status::ASYNC_EVENT_LIMIT_EXCEEDED)?;

    let [cold, hot] = [100, 400].map(|kelvins| set(feature::TEMPERATURE, kelvins));
    host.admin(set(feature::EVENTS, 2), OK)?;
    assert_eq!(with_one_more(&mut host, cold)?, (requests[0], OK, 0x02_01_01));
    // Until the log is read, another crossing is masked: each of these gets only its own answer.
    [hot, cold, get(feature::EVENTS, 0, 0)]
        .iter()
        .try_for_each(|c| host.admin(*c, OK).map(drop))?;
    assert_eq!(host.log(log::HEALTH)?[0], 2);
    host.admin(hot, OK)?;
    assert_eq!(with_one_more(&mut host, cold)?, (requests[1], OK, 0x02_01_01));

    await_interrupt(&interrupt)?;
    host.ring_sq(5, 1)?;
    await_interrupt(&interrupt)?;
    let stray = host.with_admin(Host::complete)?;
    assert_eq!((stray.cid, stray.result), (requests[2], 0x01_00_00));

    let abort = Command { cdw10: u32::from(requests[3]) << 16, ..Command::new(admin::ABORT, 0) };
    assert_eq!(with_one_more(&mut host, abort)?, (requests[3], Status::ABORT_REQUESTED, 0));
    assert_eq!(host.admin(abort, OK)?, 1);
    Ok(())
}

/// A Dataset Management of (first block, blocks) pairs.
fn dataset(host: &mut Host, ranges: &[(u64, u64)], cdw11: u32) -> Result<Command> {
    let list = host.allocate(8192)?.slice(4080, 4096 + 16);
    for (index, (lba, blocks)) in ranges.iter().enumerate() {
        list.view().write(16 * index, &[blocks << 32, *lba]);
    }
    let (dptr, cdw10) = ([iova(&list), iova(&list) + 16], ranges.len() as u32 - 1);
    Ok(Command { dptr, cdw10, cdw11, ..Command::new(nvm::DATASET_MANAGEMENT, 1) })
}

fn deallocated_blocks_read_as_zeros(volume: Spec) -> Result<()> {
    let mut served = Served::new(volume, &[])?;
    let mut host = served.disk.host()?;
    let (mut pair, before) = (host.pair(1, 8)?, served.path.metadata()?.blocks());
    for (ranges, attributes, status) in [
        (&[(0, 8)][..], 0b011, OK),
        (&[(0, 8), (SIZE / 512 - 1, 2)], nvm::DEALLOCATE, Status::LBA_OUT_OF_RANGE),
        (&[(0, 8), (u64::MAX, 2)], nvm::DEALLOCATE, Status::LBA_OUT_OF_RANGE),
    ] {
        let command = dataset(&mut host, ranges, attributes)?;
        host.expect(&mut pair, command, status)?;
    }
    let mut ranges: Vec<_> = (0..254).map(|n| (9 + 7 * n, n % 5)).collect();
    ranges.extend([(2048, 4096), (SIZE / 512 - 3, 3)]);
    let command = dataset(&mut host, &ranges, nvm::DEALLOCATE)?;
    host.expect(&mut pair, command, OK)?;
    let zeroes = host.blocks(nvm::WRITE_ZEROES, 8192, 2048);
    host.expect(&mut pair, Command { cdw12: zeroes.cdw12 | nvm::ZEROES_DEALLOCATE, ..zeroes }, OK)?;
    for (lba, blocks) in ranges.into_iter().chain([(8192, 2048)]) {
        patch(&mut served.model, lba * 512, &vec![0; blocks as usize * 512]);
    }
    ensure!(served.path.metadata()?.blocks() <= before - 6000, "the blocks were not freed");
    host.write(&mut pair, MIB + 512, &bytes(2, 8192))?;
    patch(&mut served.model, MIB + 512, &bytes(2, 8192));
    let halves = [host.read(&mut pair, 0, 4 << 20)?, host.read(&mut pair, 4 * MIB, 4 << 20)?];
    same(&halves.concat(), &served.model)?;
    served.finish()
}

fn discard_can_be_withheld() -> Result<()> {
    let served = Served::new(ext4(), &["--no-discard"])?;
    let mut host = served.disk.host()?;
    assert_eq!((host.identify(1, 0)?[520] & 4, host.identify(0, 1)?[33]), (0, 0));
    let (mut pair, command) = (host.pair(1, 8)?, dataset(&mut host, &[(0, 8)], nvm::DEALLOCATE)?);
    host.expect(&mut pair, command, Status::INVALID_OPCODE)?;
    served.finish()
}

fn shadow_doorbells_wake_a_sleeping_poller() -> Result<()> {
    let served = Served::new(ext4(), &[])?;
    let mut host = served.disk.guest()?;
    let mut early = host.pair(1, 8)?;
    host.read(&mut early, 0, 512)?;
    let pages = [host.allocate(4096)?, host.allocate(4096)?];
    let config =
        Command { dptr: pages.each_ref().map(iova), ..Command::new(admin::DOORBELL_BUFFER, 0) };
    host.admin(Command { dptr: [config.dptr[0], 0x1000], ..config }, Status::INVALID_FIELD)?;
    // This host shadows the admin queue too, from the values that it has reached by then.
    let next =
        host.admin.as_ref().map(|queue| [queue.tail(), queue.head()].map(|at| (at + 1) % 16));
    pages[0].view().write(0, &next.context("no admin queue")?);
    host.admin(config, OK)?;
    host.shadows = Some(pages);
    let (mut late, interrupt) = (host.pair(2, 8)?, host.interrupt(2)?);
    let page = host.allocate(4096)?;
    for block in 0..40 {
        assert_eq!(host.admin(get(feature::WRITE_CACHE, 0, 0), OK)?, 1);
        std::thread::sleep(Duration::from_millis(block % 4));
        for pair in [&mut early, &mut late] {
            host.expect(pair, host.blocks(nvm::READ, block, 1).with_buffer(iova(&page), 512), OK)?;
            same(&held(&page)[..512], &served.model[block as usize * 512..][..512])?;
        }
        await_interrupt(&interrupt)?;
    }
    // Without shadows this takes 2,000 messages. Now only a sleeping poller needs one.
    let (mut deep, flush) = (host.pair(3, 1024)?, Command::new(nvm::FLUSH, 1));
    let before = host.messages;
    (0..1000).try_for_each(|_| host.submit(&mut deep, flush).map(drop))?;
    (0..1000).try_for_each(|_| host.complete(&mut deep).map(drop))?;
    ensure!(host.messages - before < 1100, "{} messages", host.messages - before);
    Ok(())
}

/// A guest's IOMMU maps memory page by page.
fn a_ring_may_span_several_regions() -> Result<()> {
    let served = Served::new(ext4(), &[])?;
    let mut host = served.disk.guest()?;
    let (memory, fd) = SharedMemory::create("rings", 4 * 4096)?;
    let (memory, at) = (Span::from(memory), 1 << 30);
    for offset in (0..4).map(|page| page * 4096) {
        let map = wire::DmaMap { argsz: 32, flags: 3, offset, iova: at + offset, size: 4096 };
        host.link.call(wire::DMA_MAP, map.as_bytes(), &[fd.as_fd()])?;
    }
    host.admin(Command::create_cq(1, 160, at, None), OK)?;
    host.admin(Command::create_sq(1, 256, at + 4096, 1), Status::INVALID_FIELD)?;
    host.admin(Command::create_sq(1, 160, at + 4096, 1), OK)?;
    let mut pair = Pair::new(1, 160, memory.slice(4096, 3 * 4096), memory.slice(0, 4096));
    (0..400).try_for_each(|_| host.expect(&mut pair, Command::new(nvm::FLUSH, 1), OK).map(drop))?;
    same(&host.read(&mut pair, 0, 4096)?, &served.model[..4096])
}

fn each_way_of_flushing_survives_a_power_cut() -> Result<()> {
    let mut recorder = Recorder::start(ext4_on_disk())?;
    let rig = Rig::serve(recorder.mount()?)?;
    let (path, mut model) = (rig.volume.path("disk"), vec![0; MIB as usize]);
    sh(r#"head -c 512K /dev/zero >"$1"; truncate -s 1M "$1"; sync -f "$1""#, &[&path])?;
    let (disk, mut cuts) = (ServedDisk::start(&rig.daemon, &path, &[])?, Vec::new());
    for way in 0..4 {
        let mut host = disk.host()?;
        let (mut pair, page) = (host.pair(1, 8)?, host.allocate(4096)?);
        if way == 0 {
            host.admin(set(feature::WRITE_CACHE, 0), OK)?;
        }
        // Into a hole, and over written blocks.
        for offset in [512 * KIB + 8192 * way, 8192 * way] {
            page.view().copy_from(&bytes(offset, 4096));
            patch(&mut model, offset, &held(&page));
            let mut write = host.blocks(nvm::WRITE, offset / 512, 8).with_buffer(iova(&page), 4096);
            write.cdw12 |= if way == 1 { nvm::FUA } else { 0 };
            host.expect(&mut pair, write, OK)?;
        }
        if way == 2 {
            host.expect(&mut pair, Command::new(nvm::FLUSH, u32::MAX), OK)?;
        } else if way == 3 {
            host.configure(CC_ENTRY_SIZES | CC_ENABLE | reg::CC_SHUTDOWN_NORMAL)?;
            assert_eq!(host.state()?, reg::CSTS_READY | reg::CSTS_SHUT_DOWN);
        }
        cuts.push((recorder.progress()?.position, model.clone()));
    }
    drop((disk, rig));
    for (way, (position, model)) in cuts.into_iter().enumerate() {
        let volume = recorder.after_power_cut(position, 0)?;
        same(&std::fs::read(volume.path("disk"))?, &model).context(format!("way {way}"))?;
    }
    Ok(())
}

fn resets_drop_the_queues() -> Result<()> {
    let served = Served::new(ext4(), &[])?;
    let mut host = served.disk.guest()?;
    let config = |offset, count| wire::RegionAccess { offset, region: wire::REGION_CONFIG, count };
    // The top bit of the PCI Express capability's Device Control.
    let function_reset = [config(0x68, 2).as_bytes(), &[0, 0x80]].concat();
    let disable = wire::RegionAccess { offset: reg::CC, region: 0, count: 4 };
    let disable = [disable.as_bytes(), &[0; 4]].concat();
    let buffer = host.allocate(1 << 20)?;
    for (command, payload, keeps_admin_registers) in [
        (wire::REGION_WRITE, disable, true),
        (wire::REGION_WRITE, function_reset, false),
        (wire::DEVICE_RESET, Vec::new(), false),
    ] {
        let mut pair = host.pair(1, 64)?;
        same(&host.read(&mut pair, 0, 4096)?, &served.model[..4096])?;
        host.with_admin(|h, q| h.submit(q, Command::new(admin::ASYNC_EVENT, 0)))?;
        let read = host.blocks(nvm::READ, 0, 2048).with_buffer(iova(&buffer), 1 << 20);
        (0..60).for_each(|_| _ = pair.push(read));
        host.ring_sq(1, pair.tail())?;
        host.link.call(command, &payload, &[])?;
        buffer.view().zero();
        assert_eq!((host.state()?, host.link.read_register(reg::CC, 4)?), (0, 0));
        assert_eq!(host.link.read_register(reg::AQA, 4)? != 0, keeps_admin_registers);
        assert_eq!(served.rig.rt.status()?.clients[0].queues, 0);
        host.enable()?;
        same(&held(&buffer), &vec![0; 1 << 20])?;
    }
    served.finish()
}
