//! Results that must not depend on the route.

use std::fs;
use std::io::{Read, Seek, Write};

use crate::support::*;

tests![
    o_direct_needs_no_alignment_on_any_route,
    a_forked_childs_queue_has_the_buffers_of_the_moment,
    pipes_and_procfs_keep_the_kernels_position,
    whole_files_are_read_as_std_reads_them,
    threads_lose_nothing_while_the_route_changes,
];
roles![fork_with_a_queue];

fn o_direct_needs_no_alignment_on_any_route() -> Result<()> {
    let (mut rig, mut model) = (Rig::new()?, bytes(0, MIB));
    let path = rig.volume.file("file", &model)?;
    let open = || rig.rt.options().read(true).write(true).custom_flags(libc::O_DIRECT).open(&path);
    let (file, asynchronous) = (open()?, byway::tokio::File::from(open()?));
    let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    await_direct(&file)?;
    for seed in [1, 2] {
        if seed == 2 {
            rig.daemon.kill()?;
        }
        for (offset, len) in [(4096, 4096), (777, 1000)] {
            let (data, mut found) = (bytes(seed, len + 1), vec![0; len as usize + 1]);
            tokio.block_on(asynchronous.write_all_at(&data[1..], offset))?;
            tokio.block_on(asynchronous.read_exact_at(&mut found[1..], offset))?;
            same(&found[1..], &data[1..])?;
            patch(&mut model, offset, &data[1..]);
            file.write_all_at(&data[1..], offset + 65536)?;
            patch(&mut model, offset + 65536, &data[1..]);
        }
        same(&contents(&file)?, &model)?;
    }
    let flags = rustix::fs::fcntl_getfl(file.into_std()?)?;
    ensure!(flags.contains(rustix::fs::OFlags::DIRECT));
    Ok(())
}

fn fork_with_a_queue(_: &mut Channel) -> Result<()> {
    let mut queue = byway::Runtime::new()?.queue(2, 4096)?;
    queue.buffer_mut(1).fill(1);
    let (mut wait, mut go) = std::io::pipe()?;
    let held = queue.buffer_mut(0);
    let child = sys::fork(|| {
        held.fill(9);
        Ok(())
    })?;
    ensure!(sys::succeeded(child)? && queue.buffer(0) == [0; 4096], "the child wrote to ours");

    let child = sys::fork(|| {
        wait.read_exact(&mut [0])?;
        ensure!(queue.buffer(1) == [1; 4096] && queue.buffer_mut(1) == [1; 4096]);
        Ok(())
    })?;
    queue.buffer_mut(1).fill(2);
    go.write_all(&[0])?;
    ensure!(sys::succeeded(child)?, "the child saw our later bytes");
    Ok(())
}

fn a_forked_childs_queue_has_the_buffers_of_the_moment() -> Result<()> {
    let rig = Rig::new()?;
    Child::spawn(fork_with_a_queue, Who::Same, rig.daemon.socket())?.finish()
}

fn pipes_and_procfs_keep_the_kernels_position() -> Result<()> {
    let rig = Rig::new()?;
    let (path, mut options) = (rig.volume.path("pipe"), rig.rt.options());
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU)?;
    let pipe = options.prefer_direct(false).read(true).write(true).open(path)?;
    std::thread::scope(|scope| {
        // A read that blocks must not hold up the write that it waits for.
        let reader = scope.spawn(|| {
            let mut found = vec![0; 100];
            found.chunks_mut(1).try_for_each(|byte| (&pipe).read_exact(byte))?;
            same(&found, &bytes(0, 100))
        });
        bytes(0, 100).chunks(1).try_for_each(|byte| (&pipe).write_all(byte))?;
        reader.join().expect("no panic")
    })?;
    ensure!((&pipe).rewind().is_err());

    let (mut file, mut text) = (options.write(false).open("/proc/version")?, String::new());
    file.read_exact(&mut [0; 6])?;
    file.read_to_string(&mut text)?;
    ensure!(text == fs::read_to_string("/proc/version")?[6..]);
    Ok(())
}

fn whole_files_are_read_as_std_reads_them() -> Result<()> {
    let rig = Rig::new()?;
    let long = "é".repeat(MIB as usize).into_bytes();
    for (index, data) in [&b""[..], b"text", b"bad \xff", &long].into_iter().enumerate() {
        let path = rig.volume.file(&index.to_string(), data)?;
        for (is_direct, before) in [(false, ""), (false, "x"), (true, "x")] {
            let (mut expected, mut found) = (before.to_owned(), before.to_owned());
            let wanted = fs::File::open(&path)?.read_to_string(&mut expected);
            let mut file = rig.rt.options().read(true).prefer_direct(is_direct).open(&path)?;
            let result = file.read_to_string(&mut found);
            ensure!(result.map_err(|it| it.kind()) == wanted.map_err(|it| it.kind()));
            ensure!(found == expected && file.stream_position()? == data.len() as u64);
        }
    }
    Ok(())
}

fn threads_lose_nothing_while_the_route_changes() -> Result<()> {
    let rig = Rig::new()?;
    let file = rig.direct(&rig.volume.file("file", &[0; 4096])?)?;
    let count = |offset: u64| {
        for next in 1..=3000_u64 {
            let mut found = [0; 8];
            file.read_exact_at(&mut found, offset)?;
            ensure!(u64::from_le_bytes(found) == next - 1, "{found:?} before {next}");
            file.write_all_at(&next.to_le_bytes(), offset)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [0, 8, 16].map(|offset| scope.spawn(move || count(offset)));
        while !threads.iter().all(|thread| thread.is_finished()) {
            // The first takes the file from the daemon, and the second gives it back.
            file.set_modified(std::time::SystemTime::now())?;
            file.route();
        }
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })
}
