//! vfio-user messages.

use std::io::{Read, Write};
use std::os::fd::AsFd;

use byway_client::host::iova;
use byway_nvme::memory::SharedMemory;
use byway_nvme::spec::nvm;
use byway_nvme::vfio_user::IntoBytes;
use byway_nvme::vfio_user::{self as wire, DmaMap, DmaUnmap, Header, RegionAccess, SetIrqs};

use super::*;

on_every_controller![
    bad_messages_get_errors,
    a_broken_frame_ends_its_connection,
    a_host_that_stalls_or_vanishes_holds_nobody_up,
];

fn bad_messages_get_errors(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, pair) = fixture.connect()?;
    let (taken, (_, memfd)) = (iova(&host.allocate(8192)?), SharedMemory::create("m", 8192)?);
    let (pipe, file) = (std::io::pipe()?.0, File::open(std::env::current_exe()?)?);
    let map = DmaMap { argsz: 32, flags: 3, offset: 0, iova: 1 << 30, size: 8192 };
    let unmap = DmaUnmap { argsz: 24, flags: 0, iova: taken, size: 8192 };
    let access = |region, offset, count| RegionAccess { offset, region, count };
    let irqs = SetIrqs { argsz: 20, flags: 36, index: wire::IRQ_MSIX, start: 1, count: 1 };
    let mut refuse = |command, payload: &[u8], fds: &[_]| {
        let errno = host.link.call(command, payload, fds).err().and_then(|e| e.raw_os_error());
        ensure!(errno.is_some(), "command {command} was carried out with {payload:x?}");
        Ok(())
    };

    for command in [0, 6, 11, 12, 14, 0xffff] {
        refuse(command, &[0; 64], &[])?;
    }
    for command in [1, 2, 3, 5, 7, 8, 9, 10] {
        refuse(command, &[0; 3], &[])?;
    }
    refuse(wire::VERSION, &[1, 0, 0, 0], &[])?;
    for map in [
        DmaMap { size: 0, ..map },
        DmaMap { size: 12288, ..map },
        DmaMap { offset: 4096, ..map },
        DmaMap { offset: u64::MAX - 4095, ..map },
        DmaMap { iova: 100, ..map },
        DmaMap { iova: u64::MAX - 4095, ..map },
        DmaMap { iova: taken + 4096, ..map },
    ] {
        refuse(wire::DMA_MAP, map.as_bytes(), &[memfd.as_fd()])?;
    }
    for fd in [pipe.as_fd(), file.as_fd()] {
        refuse(wire::DMA_MAP, map.as_bytes(), &[fd])?;
        refuse(wire::DEVICE_SET_IRQS, irqs.as_bytes(), &[fd])?;
    }
    for unmap in [
        DmaUnmap { size: 4096, ..unmap },
        DmaUnmap { size: u64::MAX, ..unmap },
        DmaUnmap { flags: 1, ..unmap },
    ] {
        refuse(wire::DMA_UNMAP, unmap.as_bytes(), &[])?;
    }
    for access in [
        access(0, 2, 4),
        access(0, 0, 0),
        access(0, 0, u32::MAX),
        access(0, 1 << 20, 4),
        access(0, u64::MAX - 3, 4),
        access(4, 1 << 16, 4),
        access(7, 4095, 2),
        access(7, u64::MAX, 2),
        access(1, 0, 4),
        access(u32::MAX, 0, 4),
    ] {
        refuse(wire::REGION_READ, access.as_bytes(), &[])?;
        refuse(wire::REGION_WRITE, &[access.as_bytes(), &[0; 8]].concat(), &[])?;
    }
    refuse(wire::REGION_WRITE, access(0, 0x14, 4).as_bytes(), &[])?;
    for irqs in [
        SetIrqs { index: 0, ..irqs },
        SetIrqs { start: 4000, ..irqs },
        SetIrqs { count: u32::MAX, ..irqs },
        SetIrqs { flags: 0, ..irqs },
    ] {
        refuse(wire::DEVICE_SET_IRQS, irqs.as_bytes(), &[])?;
    }
    fixture.finish_with(host, pair)
}

fn a_broken_frame_ends_its_connection(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    for size in [0, 15, 1 << 20, u32::MAX] {
        let (host, _) = fixture.connect()?;
        let mut socket = host.link.socket();
        socket.write_all(
            Header { size, command: wire::REGION_READ, ..Header::default() }.as_bytes(),
        )?;
        assert_eq!(socket.read(&mut [0; 16])?, 0);
    }
    fixture.finish()
}

fn a_host_that_stalls_or_vanishes_holds_nobody_up(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let header = Header { size: 16, command: wire::DEVICE_GET_INFO, ..Header::default() };
    for stall in 0..3 {
        let (mut host, mut pair) = fixture.connect()?;
        // An eventfd that is full and blocking would hang a device that wrote to it.
        let interrupt = host.interrupt(1)?;
        rustix::io::write(&interrupt, &(u64::MAX - 1).to_ne_bytes())?;
        rustix::fs::fcntl_setfl(&interrupt, rustix::fs::OFlags::empty())?;
        let buffer = host.allocate(1 << 20)?;
        let read = host.blocks(nvm::READ, 0, 2048).with_buffer(iova(&buffer), 1 << 20);
        (0..60).try_for_each(|_| host.submit(&mut pair, read).map(drop))?;
        let mut socket = host.link.socket();
        match stall {
            0 => continue,
            1 => socket.write_all(&header.as_bytes()[..7])?,
            // It asks until the replies that it never reads fill the socket.
            _ => {
                socket.set_nonblocking(true)?;
                while socket.write(header.as_bytes()).is_ok() {}
            }
        }
        fixture.check_bystander()?;
    }
    fixture.finish()
}
