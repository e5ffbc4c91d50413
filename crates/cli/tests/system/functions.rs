//! Disks with functions, served through the router to a host while they are snapshotted, mirrored,
//! killed and reclassified.

mod power_cuts;
pub mod served;
mod upkeep;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::Duration;

use byway_functions::Classifier;
use byway_nvme::spec::{Status, nvm};
use rustix::process::{Signal, kill_process};

use self::served::*;
use crate::support::*;

tests![
    the_commands_need_no_daemon,
    the_commands_take_ordinary_files,
    argon2_takes_no_more_memory_than_there_is,
    first_writes_are_completed_and_zeros_give_space_back,
    every_format_survives_killed_functions(ext4),
    every_format_survives_killed_functions(ext4_on_disk),
    hits_need_no_function_and_no_request_skips_one,
    snapshots_are_taken_under_load,
    a_mirror_is_added_under_load_and_survives_a_crash,
    a_stopped_server_leaves_its_mirror_in_step,
    a_served_disk_is_mirrored_over_nbd,
    a_classifier_is_replaced_in_use_and_stays_inside_its_files,
    a_function_of_your_own_sees_every_write_and_is_confined,
    an_async_function_has_a_whole_batch_in_flight,
    a_disk_outlives_its_daemon,
];

fn the_commands_need_no_daemon() -> Result<()> {
    need_tool("qemu-img")?;
    fs::write(scratch().join("data"), bytes(1, 3 * MIB + 100))?;
    let text = r#"
        byway disk create 'my vm.qcow2' --size 4MiB
        byway disk write 'my vm.qcow2' < data
        qemu-img compare -q -f qcow2 -F raw 'my vm.qcow2' data
        byway disk snapshot create 'my vm.qcow2' 'day 1'
        printf later | byway disk write 'my vm.qcow2' --offset 1M
        [ "$(byway disk read 'my vm.qcow2' --offset 1M --length 5)" = later ]
        byway disk snapshot list 'my vm.qcow2' | grep 'backs the disk  day 1'
        byway disk snapshot clone 'my vm.qcow2' 'day 1' clone
        byway disk snapshot revert 'my vm.qcow2' 'day 1'
        byway disk snapshot merge clone
        byway disk mirror add clone copy | grep 'in step'
        byway disk info clone --json | grep '"degraded": false'
        qemu-img compare -q -f raw -F raw copy data

        qemu-img convert -O qcow2 -c data theirs
        fails byway disk write theirs < data | grep 'give the format'
        byway disk read theirs --format qcow2 | cmp -n 3145828 - data
        byway disk create small --size 1M
        fails byway disk write small < data | grep 'nothing was written'
        fails byway disk create small --size 2M | grep exists

        echo secret > key
        byway disk create locked.luks --size 4M --luks1 --key-file key --unlock-time 1ms
        byway disk write locked.luks --key-file key < data
        qemu-img convert --object secret,id=s,file=key --image-opts driver=luks,key-secret=s,file.filename=locked.luks flat
        cmp -n 3145828 flat data
        fails byway disk read locked.luks --key-file data | grep 'no keyslot'
    "#;
    script(scratch(), &scratch().join("no daemon"), text).map(drop)
}

fn the_commands_take_ordinary_files() -> Result<()> {
    need_tool("qemu-img")?;
    fs::write(scratch().join("data"), bytes(1, MIB))?;
    let text = r#"
        mkdir vm; qemu-img create -q -f qcow2 -b ../data -F raw vm/top; chmod 600 vm/top
        fails byway disk read vm/top -f qcow2 | grep -e --allow-outside-backing
        byway disk snapshot create vm/top 12:30
        byway disk snapshot delete vm/top 12:30 --allow-outside-backing
        byway disk resize vm/top -f qcow2 --size 2M --allow-outside-backing
        qemu-img compare -q -f qcow2 -F raw vm/top data
        fails byway disk resize vm/top -f qcow2 --size 1M --allow-outside-backing | grep -e --shrink

        byway disk mirror add vm/top copy -f qcow2 --allow-outside-backing
        byway disk mirror status vm/top | grep 'in step'
        fails byway disk write copy < data | grep 'is the mirror of'
        rm copy
        fails byway disk mirror status vm/top | grep 'target is missing'
        byway disk info vm/top --json | grep '"fault": "missing"'

        printf secret > key
        byway disk create locked.luks --size 1M --key-file - --unlock-time 1ms < key
        fails byway disk write locked.luks --key-file - < data | grep 'another way'
        byway disk write locked.luks --key-file /dev/fd/3 < data 3< key
        head -c 1M locked.luks > header; dd if=/dev/zero of=locked.luks bs=1M count=1 conv=notrunc
        byway disk read locked.luks --header header --key-file - < key | cmp - data
    "#;
    script(scratch(), &scratch().join("no daemon"), text).map(drop)
}

fn argon2_takes_no_more_memory_than_there_is() -> Result<()> {
    need_tool("cryptsetup")?;
    let text = r#"
        printf secret > key; truncate -s 17M image
        cryptsetup luksFormat -q --key-file key --pbkdf argon2id --pbkdf-force-iterations 4 --pbkdf-memory 256000 image
        ulimit -v 250000
        fails byway disk read image -f luks --key-file key | grep 'needs 250 MiB'
    "#;
    script(scratch(), &scratch().join("no daemon"), text).map(drop)
}

fn first_writes_are_completed_and_zeros_give_space_back() -> Result<()> {
    need_tool("qemu-img")?;
    let rig = Rig::new()?;
    let model = create(&rig, "qcow2")?;
    on(&rig, "byway disk snapshot create vm base")?;
    let server = Server::start(&rig, "")?;
    let mut host = server.host(model)?;
    host.work(3)?;
    eventually("the clusters that were written in part are whole", || {
        let map = on(&rig, "qemu-img map -U --output=json -f qcow2 vm")?;
        let extents: Vec<serde_json::Value> = serde_json::from_str(&map)?;
        let mut own = extents.iter().filter(|extent| extent["depth"] == 0);
        Ok(own.all(|extent| extent["length"].as_u64().is_some_and(|len| len % 65536 == 0)))
    })?;
    host.verify()?;

    let allocated = || Ok::<_, anyhow::Error>(rig.volume.path("vm").metadata()?.blocks() * 512);
    let before = allocated()?;
    ensure!(host.one(nvm::WRITE_ZEROES, 0, SIZE as usize)? == Status::SUCCESS);
    ensure!(host.one(nvm::FLUSH, 0, 0)? == Status::SUCCESS);
    ensure!(
        allocated()? + SIZE / 2 < before,
        "the image still takes {} of {before} bytes",
        allocated()?
    );
    host.model.fill(0);
    host.work(3)?;
    host.verify()?;
    server.stop()?;
    fs::write(scratch().join("model"), &host.model)?;
    on(
        &rig,
        r#"qemu-img check -q vm; qemu-img compare -f qcow2 -F raw vm "$BYWAY_TEST_SCRATCH/model""#,
    )
    .map(drop)
}

fn every_format_survives_killed_functions(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec.size(256 * MIB))?;
    for format in ["qcow2", "luks", "plain", "qcow2+luks"] {
        let (model, key) = (create(&rig, format)?, if format == "qcow2" { "" } else { KEY });
        if format.starts_with("qcow2") {
            on(&rig, "byway disk snapshot create vm base")?;
        }
        let server = Server::start(&rig, key)?;
        let mut host = server.host(model)?;
        ensure!(host.guest.block_size() == if format.contains("luks") { 4096 } else { 512 });
        for _ in 0..3 {
            host.burst(|| Ok(kill_process(server.function()?, Signal::KILL)?))?;
            host.work(4).context(format)?;
        }
        host.verify().context(format)?;
        server.stop()?;
        same(&contents_of(&rig, &format!("vm {key}"))?, &host.model).context(format)?;
    }
    rig.check().map(drop)
}

fn hits_need_no_function_and_no_request_skips_one() -> Result<()> {
    let rig = Rig::new()?;
    let model = create(&rig, "qcow2")?;
    let server = Server::start(&rig, "")?;
    let mut host = server.host(model)?;
    let field =
        |at: usize| u16::from_le_bytes([host.guest.namespace[at], host.guest.namespace[at + 1]]);
    ensure!((field(46), field(64)) == (128, 127), "NOIOB and NPWG should be one cluster");
    host.verify()?;
    host.guest.buffer(0).copy_from(&host.model[..512]);
    ensure!(host.one(nvm::WRITE, 0, 512)? == Status::SUCCESS);
    server.freeze_function()?;
    host.verify()?;
    ensure!(host.one(nvm::WRITE, SIZE - LONGEST as u64 / 2, LONGEST / 2)? == Status::SUCCESS);
    kill_process(server.function()?, Signal::CONT)?;
    drop(host);
    server.stop()?;

    let model = create(&rig, "luks")?;
    let server = Server::start(&rig, KEY)?;
    let mut host = server.host(model)?;
    host.verify()?;
    let before = stored(&rig.volume.path("vm"))?;
    server.freeze_function()?;
    host.guest.push(0, nvm::WRITE, 0, 4096, 0);
    host.guest.push(1, nvm::READ, 4096, 4096, 0);
    host.guest.submit();
    std::thread::sleep(std::time::Duration::from_millis(100));
    ensure!(host.guest.poll().is_none(), "a request completed without its function");
    same(&stored(&rig.volume.path("vm"))?, &before)?;
    kill_process(server.function()?, Signal::KILL)?;
    ensure!([host.guest.wait()?.1, host.guest.wait()?.1] == [Status::SUCCESS; 2]);
    host.check(1, 4096, 4096)
}

fn snapshots_are_taken_under_load() -> Result<()> {
    need_tool("qemu-img")?;
    let rig = Rig::on(ext4().size(256 * MIB))?;
    let model = create(&rig, "qcow2")?;
    let server = Server::start(&rig, "")?;
    let mut host = server.host(model)?;
    host.work(3)?;
    on(&rig, "byway disk snapshot create vm quiet")?;
    let quiet = host.model.clone();
    let (dir, socket) = (rig.volume.dir(), rig.daemon.socket());
    let sums = host.work_during(|| {
        script(
            dir,
            socket,
            "for n in 1 2 3; do byway disk snapshot create vm $n >&2; cksum vm@$n; done",
        )
    })?;
    host.work(5)?;
    on(
        &rig,
        "fails byway disk snapshot revert vm 1 | grep 'in use'; fails byway disk write vm </dev/null | grep 'in use'",
    )?;
    same(&contents_of(&rig, "vm@quiet")?, &quiet)?;
    host.verify()?;
    server.stop()?;
    ensure!(on(&rig, "cksum vm@1 vm@2 vm@3")? == sums, "a snapshot changed");
    fs::write(rig.volume.path("model"), &host.model)?;
    on(&rig, "for image in vm vm@*; do qemu-img check -q -f qcow2 $image; done; qemu-img compare -f qcow2 -F raw vm model").map(drop)
}

fn a_mirror_is_added_under_load_and_survives_a_crash() -> Result<()> {
    let rig = Rig::on(ext4().size(256 * MIB))?;
    let elsewhere = scratch().join("copy");
    for (format, copy) in
        [("raw", Path::new("copy")), ("qcow2", &elsewhere), ("luks", Path::new("ciphertext"))]
    {
        let (model, key) = (create(&rig, format)?, if format == "luks" { KEY } else { "" });
        let server = Server::start(&rig, if format == "raw" { "--routed" } else { key })?;
        let mut host = server.host(model)?;
        let (dir, socket) = (rig.volume.dir(), rig.daemon.socket());
        host.work_during(|| {
            script(dir, socket, &format!("byway disk mirror add vm {copy:?} | grep 'in step'"))
        })?;
        host.work(5)?;
        let copy =
            format!("{copy:?} {key} --format {}", if format == "luks" { format } else { "raw" });
        same(&contents_of(&rig, &copy)?, &host.model).context(format)?;

        host.burst(|| Ok(kill_process(server.function()?, Signal::KILL)?))?;
        host.work(2)?;
        let function = server.function()?;
        let crash = host.burst(|| {
            server.signal(Signal::STOP)?;
            kill_process(function, Signal::KILL)?;
            server.signal(Signal::KILL)?;
            bail!("crashed")
        });
        ensure!(crash.is_err_and(|error| error.to_string() == "crashed"));
        eventually("the disk is free", || Ok(on(&rig, "byway disk mirror resync vm").is_ok()))?;
        same(&contents_of(&rig, &copy)?, &contents_of(&rig, &format!("vm {key}"))?)
            .context(format)?;
    }
    Ok(())
}

/// The daemon sets mtime after direct writes, which must not look like another program's.
fn a_stopped_server_leaves_its_mirror_in_step() -> Result<()> {
    let rig = Rig::on(ext4().size(256 * MIB))?;
    let status = "sleep 0.05; byway disk mirror status vm";
    for format in ["raw", "qcow2"] {
        let mut model = create(&rig, format)?;
        on(&rig, &format!("byway disk mirror add vm {format}.copy"))?;
        on(&rig, &format!("echo data | byway disk write vm; {status}"))?;
        model[..5].copy_from_slice(b"data\n");
        let server = Server::start(&rig, "")?;
        let mut host = server.host(model)?;
        host.work(3)?;
        // Longer than a tick of the clock that sets mtime.
        std::thread::sleep(Duration::from_millis(20));
        ensure!(host.one(nvm::WRITE, 0, 4096)? == Status::SUCCESS);
        server.stop()?;
        on(&rig, status).context(format)?;
    }
    on(&rig, &format!("byway disk snapshot create vm a; {status}")).map(drop)
}

fn a_served_disk_is_mirrored_over_nbd() -> Result<()> {
    need_tool("qemu-nbd")?;
    let rig = Rig::new()?;
    let model = create(&rig, "qcow2")?;
    let (copy, socket) = (scratch().join("copy"), scratch().join("nbd.sock"));
    fs::File::create(&copy)?.set_len(SIZE)?;
    let mut command = std::process::Command::new("qemu-nbd");
    let mut nbd =
        command.args(["--persistent", "-f", "raw", "-k"]).args([&socket, &copy]).spawn()?;
    let mut test = || {
        eventually("qemu-nbd listens", || Ok(socket.exists()))?;
        let server = Server::start(&rig, "")?;
        let mut host = server.host(model.clone())?;
        let add = format!("byway disk mirror add vm 'nbd+unix:///?socket={}'", socket.display());
        let (dir, daemon) = (rig.volume.dir(), rig.daemon.socket());
        host.work_during(|| {
            script(dir, daemon, &format!("{add}; byway disk snapshot create vm a"))
        })?;
        host.work(3)?;
        on(&rig, "byway disk mirror status vm")?;
        same(&fs::read(&copy)?, &host.model)?;
        nbd.kill()?;
        eventually("the idle disk is degraded", || {
            Ok(on(&rig, "byway disk mirror status vm").is_err())
        })?;
        host.work(1)?;
        host.verify()?;
        server.stop()
    };
    let result = test();
    nbd.kill().and_then(|()| nbd.wait())?;
    result
}

fn a_classifier_is_replaced_in_use_and_stays_inside_its_files() -> Result<()> {
    need_tool("clang")?;
    let rig = Rig::new()?;
    let model = create(&rig, "qcow2")?;
    on(&rig, "byway disk snapshot create vm base")?;
    fs::write(rig.volume.path("byway_classifier.h"), Classifier::HEADER)?;
    let compile = |body: &str| {
        let source = format!(
            "#include \"byway_classifier.h\"\nvolatile __u64 count;\nBYWAY_CLASSIFIER(test, r) {{ {body} }}"
        );
        fs::write(rig.volume.path("test.c"), source)?;
        on(&rig, "clang -target bpf -O2 -g -c test.c")
    };
    compile("return BYWAY_FUNCTION;")?;
    let server = Server::start(&rig, "--classifier test.o")?;
    let mut host = server.host(model)?;
    let replace = |body: &str| {
        compile(body)?;
        let old = server.function()?;
        server.signal(Signal::HUP)?;
        eventually("the function is new", || Ok(server.function()? != old))
    };
    host.work(2)?;
    let base = stored(&rig.volume.path("vm@base"))?;

    let cases = [
        ("r->to[0].file = 1; return BYWAY_FAST;", Status::ACCESS_DENIED),
        ("r->to[0].file = 1; return BYWAY_FAST | BYWAY_KERNEL;", Status::ACCESS_DENIED),
        ("r->to[0].file = 2; return BYWAY_FAST;", Status::ACCESS_DENIED),
        ("r->to[0].offset = -512; return BYWAY_FAST;", Status::ACCESS_DENIED),
        ("r->offset = -512; return BYWAY_FUNCTION;", Status::INTERNAL_ERROR),
        ("r->len = 1 << 30; return BYWAY_FUNCTION;", Status::INTERNAL_ERROR),
        ("for (;;) count++;", Status::INTERNAL_ERROR),
        ("r->to[0].file = 9; return BYWAY_FAST | BYWAY_HOOK;", Status::INTERNAL_ERROR),
        ("return BYWAY_ZEROS;", Status::INTERNAL_ERROR),
        ("return -1;", Status::INTERNAL_ERROR),
    ];
    for (body, expected) in cases {
        replace(body)?;
        let status = host.one(nvm::WRITE, 0, 4096)?;
        ensure!(status == expected, "{body} gave {status}");
    }
    replace("return byway_fail(r, ++count);")?;
    ensure!(
        [host.one(nvm::FLUSH, 0, 0)?, host.one(nvm::FLUSH, 0, 0)?] == [Status(1), Status(2)],
        "a map forgot"
    );

    replace("return BYWAY_FUNCTION;")?;
    host.burst(|| {
        fs::write(rig.volume.path("test.o"), "not an object")?;
        server.signal(Signal::HUP)
    })?;
    host.burst(|| replace("return r->finished ? BYWAY_COMPLETE : BYWAY_FUNCTION | BYWAY_HOOK;"))?;
    host.verify()?;
    server.stop()?;
    same(&stored(&rig.volume.path("vm@base"))?, &base)?;

    let model = create(&rig, "raw")?;
    compile("return count++ % 2 ? BYWAY_FAST : BYWAY_FAST | BYWAY_KERNEL;")?;
    let (server, before) =
        (Server::start(&rig, "--classifier test.o")?, rig.rt.status()?.kernel_ops);
    let mut host = server.host(model)?;
    host.work(5)?;
    host.verify()?;
    ensure!(rig.rt.status()?.kernel_ops > before, "nothing took the kernel path");
    server.stop()
}

fn example(name: &str) -> Result<PathBuf> {
    let path = Path::new(env!("CARGO_BIN_EXE_byway")).with_file_name("examples").join(name);
    match path.exists() {
        true => Ok(path),
        false => skip("build it with `cargo build -p byway-functions --examples`"),
    }
}

/// The service gives no verdict until it has been asked about every write.
fn an_async_function_has_a_whole_batch_in_flight() -> Result<()> {
    const WRITES: usize = 8;
    let (example, rig) = (example("approve")?, Rig::new()?);
    let model = create(&rig, "qcow2")?;
    fs::copy(example, rig.volume.path("approve"))?;
    let service = UnixDatagram::bind(rig.volume.path("approver.sock"))?;
    service.set_read_timeout(Some(patience(Duration::from_secs(20))))?;
    let server = Server::start(&rig, "--function ./approve")?;
    let mut host = server.host(model)?;
    for slot in 0..WRITES {
        host.guest.buffer(slot).copy_from(&[7; 4096]);
        host.guest.push(slot, nvm::WRITE, slot as u64 * MIB, 4096, 0);
    }
    host.guest.submit();
    let ask = |_| {
        let mut offset = [0; 8];
        service.recv_from(&mut offset).map(|(_, asker)| (u64::from_le_bytes(offset), asker))
    };
    for (offset, asker) in (0..WRITES).map(ask).collect::<Result<Vec<_>, _>>()? {
        service.send_to_addr(&[u8::from(offset > 0)], &asker)?;
    }
    for _ in 0..WRITES {
        let (slot, status) = host.guest.wait()?;
        ensure!(status == if slot > 0 { Status::SUCCESS } else { Status::ACCESS_DENIED });
    }
    (1..WRITES).for_each(|slot| host.model[slot * MIB as usize..][..4096].fill(7));
    host.verify()?;
    server.stop()
}

fn a_function_of_your_own_sees_every_write_and_is_confined() -> Result<()> {
    let example = example("guard")?;
    let rig = Rig::new()?;
    let model = create(&rig, "qcow2+luks")?;
    fs::copy(example, rig.volume.path("guard"))?;
    let server = Server::start(&rig, &format!("{KEY} --function ./guard"))?;
    let mut host = server.host(model)?;
    host.verify()?;
    ensure!(host.one(nvm::WRITE, 0, 4096)? == Status::ACCESS_DENIED);
    ensure!(host.one(nvm::WRITE_ZEROES, 0, 4096)? == Status::ACCESS_DENIED);
    ensure!(host.one(nvm::WRITE_ZEROES, MIB, 4096)? == Status::SUCCESS);
    host.model[MIB as usize..][..4096].fill(0);
    host.verify()?;
    let status = fs::read_to_string(format!("/proc/{}/status", server.function()?))?;
    for line in ["Uid:\t65534\t65534\t65534", "CapPrm:\t0000000000000000", "Seccomp:\t2"] {
        ensure!(status.contains(line), "no {line:?} in {status}");
    }
    server.stop()
}

fn a_disk_outlives_its_daemon() -> Result<()> {
    let mut rig = Rig::new()?;
    let model = create(&rig, "qcow2")?;
    on(&rig, "byway disk snapshot create vm base")?;
    let server = Server::start(&rig, "")?;
    let mut host = server.host(model)?;
    // More quick restarts than a function is allowed failures.
    for end in [Daemon::kill, Daemon::stop].repeat(6) {
        host.burst(|| end(&mut rig.daemon).and_then(|()| rig.daemon.start()))?;
    }
    // The daemon stops while commands wait for a function.
    server.freeze_function()?;
    host.burst(|| {
        rig.daemon.stop()?;
        rustix::process::kill_process(server.function()?, Signal::KILL)?;
        rig.daemon.start()
    })?;
    host.verify()?;
    server.stop()?;
    same(&contents_of(&rig, "vm")?, &host.model)
}
