//! Chains through the daemon: every route and medium, wrong programs, and the commands.

mod files;

use std::fs;
use std::io::{BufWriter, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use byway::chain::{ChainError, Function, RunChain, filter, kv, runs};
use byway::{File, Runtime};
use proptest::collection::vec;
use proptest::prop_oneof;

use crate::support::*;

tests![
    every_route_gives_one_answer(ext4),
    every_route_gives_one_answer(xfs_on_disk),
    shipped_programs_run_on_the_device,
    lookups_survive_revocations(ext4),
    lookups_survive_revocations(ext4_on_disk),
    lookups_survive_the_daemon,
    a_wrong_program_fails_its_own_command,
    endless_chains_hold_no_one_up,
    a_chain_needs_the_right_to_read,
    dropped_functions_are_unloaded,
    the_timing_model_sets_a_floor,
    the_kv_commands,
    the_bpf_commands,
];

/// Reads the (offset, length) pairs of its input, `input[0]` of them a hop, and hashes what it sees.
const GATHER: &str = "BYWAY_CHAIN(gather, chain) {
    static __u64 hash, next = 1, asked;
    __u64 *input = (void *)chain->scratch;
    for (__u32 i = 0; i < chain->count; i++) hash = hash * 31 + chain->got[i];
    for (__u64 i = 0; i < asked / 8 + 2; i++) hash = hash * 31 + ((__u64 *)chain->data)[i];
    for (asked = 0; chain->next_count < input[0] && next * 8 < chain->input_len; next += 2) {
        byway_read(chain, input[next], input[next + 1]);
        asked += input[next + 1];
    }
    return chain->next_count ? 0 : (input[0] = hash, byway_done(chain, 8));
}";

const WRONG: &str = "BYWAY_CHAIN(wrong, chain) {
    volatile __u64 *input = (void *)chain->scratch;
    if (*input == 1) return *(volatile int *)input[1];
    while (*input == 2) {}
    if (*input == 3) return byway_read(chain, chain->hop % 512, 8);
    if (*input == 4) { for (input[1] = 0; input[1] < 200000; input[1]++) {} return byway_read(chain, 0, 8); }
    return *input == 5 ? 42 : byway_done(chain, *input);
}";

/// Compiles C as the manual says to, with the header that the command prints.
fn compile(source: &str) -> Result<PathBuf> {
    need_tool("clang")?;
    fs::write(scratch().join("byway.h"), run(byway().args(["bpf", "header"]))?)?;
    fs::write(scratch().join("f.c"), format!("#include \"byway.h\"\n{source}"))?;
    sh("cd \"$1\"; clang -target bpf -O2 -g -c f.c", &[scratch()])?;
    Ok(scratch().join("f.o"))
}

fn function(source: &str) -> Result<Function> {
    Ok(Function::link(&fs::read(compile(source)?)?)?)
}

/// A database of 29,791 keys.
fn database(volume: &Volume) -> Result<PathBuf> {
    let path = volume.path("db");
    kv::create(BufWriter::new(fs::File::create(&path)?), 3)?;
    Ok(path)
}

fn expect(key: u64, value: Option<&kv::Value>) -> Result<()> {
    ensure!(value.map(kv::trim) == Some(key.to_string().as_bytes()), "wrong value for {key}");
    Ok(())
}

/// Looks up `depth` keys at once, and calls `meanwhile` while they are in flight.
fn lookups(
    rt: &Runtime,
    db: &File,
    depth: usize,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (mut queue, key) = (rt.queue(depth, kv::VALUE_BYTES)?, |slot| slot as u64 * 7919 % 29_791);
    for slot in 0..depth {
        queue.chain(slot, db, kv::Get::new(key(slot)).request())?;
    }
    queue.submit();
    meanwhile()?;
    for _ in 0..depth {
        let done = queue.wait().context("a chain was lost")?;
        expect(key(done.slot), kv::Get::value(&queue.buffer(done.slot)[..done.result?]))?;
    }
    Ok(())
}

fn every_route_gives_one_answer(spec: Spec) -> Result<()> {
    let (gather, rig) = (function(GATHER)?, Rig::on(spec)?);
    let paths = ["direct", "kernel", "local"].map(|name| rig.volume.path(name));
    for path in &paths {
        // Alternate blocks and holes, then unwritten space, then a short last block.
        let file = fs::File::create(path)?;
        for block in (0..40).step_by(2) {
            file.write_all_at(&bytes(block, 4096), block * 4096)?;
        }
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 40 * 4096, 16384)?;
        file.write_all_at(&bytes(1, 1000), 44 * 4096)?;
    }
    let (direct, _outsider) = (rig.direct(&paths[0])?, fs::File::open(&paths[1])?);
    let (kernel, plain) = (rig.open(&paths[1])?, fs::File::open(&paths[2])?);
    await_kernel(&kernel)?;
    let local = Runtime::local().open(&paths[2])?;
    let unbuffered = std::os::unix::fs::OpenOptionsExt::custom_flags(
        Runtime::local().options().read(true),
        libc::O_DIRECT,
    )
    .open(&paths[2])?;

    let mut queue = rig.rt.queue(4, 1024)?;
    let offset = prop_oneof![0..190_000u64, proptest::strategy::Just(1 << 62), 180_000..182_000u64];
    check(100, (1..=16u64, vec((offset, 0..4000u64), 0..50)), |(per_hop, reads)| {
        let words = [per_hop].into_iter().chain(reads.into_iter().flat_map(<[u64; 2]>::from));
        let input: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
        let request = gather.request(4000, 9000, &input);
        let hash = |file: &dyn RunChain| -> Result<_> {
            let mut hash = [0; 8];
            ensure!(file.run_chain(request, &mut hash)? == 8);
            Ok(hash)
        };
        let expected = hash(&plain)?;
        ensure!(rig.directly(|| hash(&direct))? == expected);
        for (slot, file) in [&direct, &kernel, &local, &unbuffered].into_iter().enumerate() {
            ensure!(hash(file)? == expected, "blocking on {}", file.route());
            queue.chain(slot, file, request)?;
        }
        while let Some(done) = queue.wait() {
            ensure!(queue.buffer(done.slot)[..done.result?] == expected, "slot {}", done.slot);
        }
        Ok(())
    })
}

fn shipped_programs_run_on_the_device() -> Result<()> {
    let rig = Rig::new()?;
    let db = rig.direct(&database(&rig.volume)?)?;
    // A file that has just grown has a tail that only the kernel serves.
    let sorted = rig.direct(&rig.volume.file("runs", &[])?)?;
    runs::append(&sorted, (0..9000).map(|key| (key, Some("old"))), File::sync_data)?;
    runs::append(&sorted, [(5, Some("new")), (6, None)], |_| Ok(()))?;
    let found = [4, 5, 6].map(|key| runs::get(&sorted, key).map(|v| v.map(String::from_utf8)));
    ensure!(format!("{found:?}") == r#"[Ok(Some(Ok("old"))), Ok(Some(Ok("new"))), Ok(None)]"#);

    rig.directly(|| {
        expect(29_790, kv::get(&db, 29_790)?.as_ref())?;
        ensure!(kv::get(&db, 29_791)?.is_none());
        let keys: Vec<u64> = (0..29_791).step_by(701).collect();
        keys.iter()
            .zip(kv::multi_get(&db, &keys)?)
            .try_for_each(|(k, v)| expect(*k, v.as_ref()))?;
        let records = kv::range(&db, 900..1900).collect::<Result<Vec<_>, _>>()?;
        ensure!(records.iter().map(|record| record.0).eq(900..1900));
        records.iter().try_for_each(|(key, value)| expect(*key, Some(value)))?;
        ensure!(kv::sum(&db, 0..u64::MAX)? == 0x2020_2020_2020_2020u64.wrapping_mul(29_791));

        let ending = u64::from_le_bytes(*b"777\0\0\0\0\0");
        let sevens = filter::Filter { record_bytes: 64, field: 60..63, values: ending..=ending };
        let mut matches = 0;
        filter::scan(&db, 993 * 512..u64::MAX, &sevens, |_| matches += 1)?;
        ensure!(matches == 30);
        // More than a queue group runs at once.
        lookups(&rig.rt, &db, 500, || Ok(()))
    })
}

fn lookups_survive_revocations(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = database(&rig.volume)?;
    let (db, stop) = (rig.direct(&path)?, AtomicBool::new(false));
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            while !stop.load(Relaxed) {
                ensure!(kv::sum(&db, 0..5000)? == 0x2020_2020_2020_2020u64.wrapping_mul(5000));
            }
            Ok(())
        });
        let revoked = (0..20).try_for_each(|_| {
            let mut outsider = None;
            lookups(&rig.rt, &db, 100, || {
                outsider = Some(fs::File::open(&path)?);
                Ok(())
            })?;
            lookups(&rig.rt, &db, 100, || {
                drop(outsider);
                Ok(())
            })?;
            await_direct(&db)
        });
        stop.store(true, Relaxed);
        revoked.and(reader.join().expect("the reader does not panic"))
    })
}

fn lookups_survive_the_daemon() -> Result<()> {
    let Rig { rt, mut daemon, volume } = Rig::new()?;
    let db = rt.open(database(&volume)?)?;
    for end in [Daemon::kill, Daemon::stop] {
        await_direct(&db)?;
        expect(7, kv::get(&db, 7)?.as_ref())?;
        lookups(&rt, &db, 4000, || end(&mut daemon))?;
        expect(8, kv::get(&db, 8)?.as_ref())?;
        daemon.start()?;
    }
    await_direct(&db)?;
    lookups(&rt, &db, 10, || Ok(()))?;
    ensure!(rt.status()?.direct_ops >= 10);
    Ok(())
}

fn a_wrong_program_fails_its_own_command() -> Result<()> {
    let (wrong, rig) = (function(WRONG)?, Rig::new()?);
    let db = rig.direct(&database(&rig.volume)?)?;
    let (plain, mut queue) = (fs::File::open(scratch().join("f.o"))?, rig.rt.queue(1, 8)?);
    for (case, words) in [
        (1u8, "reads outside the program's memory, at f.c:4: if (*input == 1)"),
        (2, "ran out of fuel, as an endless loop does, at f.c:5: while"),
        (3, "asks for more than 65536 hops, at f.c:"),
        (5, "wrong: the program returned 42"),
        (9, "has 9 bytes"),
    ] {
        let input = [case];
        let request = wrong.request(0, 8, &input);
        let expected = plain.run_chain(request, &mut [0; 8]).unwrap_err().to_string();
        ensure!(
            expected.replace(&format!("{}/", scratch().display()), "").contains(words),
            "{expected}"
        );
        queue.chain(0, &db, request)?;
        for result in [db.run_chain(request, &mut [0; 8]), queue.wait().context("lost")?.result] {
            let error = result.err().context("the chain succeeded")?;
            ensure!(error.to_string() == expected, "{error}");
            ensure!(case == 9 || error.downcast::<ChainError>().is_ok());
        }
        expect(1, rig.directly(|| Ok(kv::get(&db, 1)?))?.as_ref())?;
    }
    for request in [wrong.request(0, 65537, &[]), wrong.request(0, 8, &[0; 4097])] {
        ensure!(db.run_chain(request, &mut []).unwrap_err().kind() == ErrorKind::InvalidInput);
    }
    Ok(())
}

/// Each of these chains would keep the poller busy for many seconds.
fn endless_chains_hold_no_one_up() -> Result<()> {
    let (wrong, Rig { rt, mut daemon, volume }) = (function(WRONG)?, Rig::new()?);
    let path = database(&volume)?;
    let (hog, mut queue) = (rt.open(&path)?, rt.queue(64, 8)?);
    for slot in 0..64 {
        queue.chain(slot, &hog, wrong.request(0, 8, &[4]))?;
    }
    queue.submit();
    let other = daemon.connect()?;
    promptly(|| {
        let db = other.open(&path)?;
        await_direct(&db)?;
        (0..100).try_for_each(|key| expect(key, kv::get(&db, key)?.as_ref()))?;
        let _outsider = fs::File::open(&path)?;
        (0..100).try_for_each(|key| expect(key, kv::get(&db, key)?.as_ref()))
    })?;
    ensure!(queue.poll().is_none(), "the chains were to be running still");
    // Dropping the queue would run them to their end.
    std::mem::forget(queue);
    promptly(|| daemon.stop())
}

fn a_chain_needs_the_right_to_read() -> Result<()> {
    let rig = Rig::new()?;
    let path = database(&rig.volume)?;
    let db = rig.rt.options().write(true).open(&path)?;
    await_direct(&db)?;
    ensure!(kv::get(&db, 1).unwrap_err().raw_os_error() == Some(libc::EBADF));
    Ok(())
}

/// Together these are several times what a user may have loaded.
fn dropped_functions_are_unloaded() -> Result<()> {
    let object =
        fs::read(compile("BYWAY_CHAIN(nothing, chain) { return byway_done(chain, 1); }")?)?;
    let rig = Rig::new()?;
    let file = rig.direct(&rig.volume.file("f", b"data")?)?;
    let mut kept = Vec::new();
    let error = loop {
        let function = Function::link(&object)?;
        match file.run_chain(function.request(0, 4, &[]), &mut [0]) {
            Ok(_) => kept.push(function),
            Err(error) => break error,
        }
    };
    ensure!(error.kind() == ErrorKind::QuotaExceeded && kept.len() > 1000, "{error}");
    kept.clear();
    ensure!(file.run_chain(Function::link(&object)?.request(0, 4, &[]), &mut [0])? == 1);
    Ok(())
}

fn the_timing_model_sets_a_floor() -> Result<()> {
    let volume = ext4().mount()?;
    let model = "read-ns=10000000,write-ns=30000000,walk-ns=10000000";
    let daemon = Daemon::serve_with(&[volume.dir()], &["--timing-model", model])?;
    let db = daemon.connect()?.options().read(true).write(true).open(database(&volume)?)?;
    await_direct(&db)?;
    let takes = |millis: u64, work: &dyn Fn() -> Result<()>| {
        let start = Instant::now();
        work()?;
        ensure!(start.elapsed() >= Duration::from_millis(millis), "under {millis} ms");
        Ok(())
    };
    takes(20, &|| Ok(db.read_exact_at(&mut [0; 512], 0)?))?;
    takes(30, &|| Ok(db.write_all_at(&[0; 8], 0)?))?;
    takes(4 * 20, &|| expect(9, kv::get(&db, 9)?.as_ref()))
}

/// The standard error of a command that must fail.
fn refusal(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.code() == Some(1), "{command:?}: {}", output.status);
    Ok(String::from_utf8(output.stderr)?)
}

fn the_kv_commands() -> Result<()> {
    let rig = Rig::new()?;
    for path in [rig.volume.path("a b.db"), scratch().join("local.db")] {
        let kv = |verb: &str, args: &[&str]| {
            let mut command = rig.daemon.command();
            command.args(["kv", verb]).arg(&path).args(args);
            command
        };
        ensure!(refusal(&mut kv("create", &["--levels", "7"]))?.contains("free") && !path.exists());
        ensure!(run(&mut kv("create", &["--levels", "2"]))?.starts_with("961 keys"));
        ensure!(refusal(&mut kv("create", &[]))?.contains("exists"));
        ensure!(run(&mut kv("get", &["960", "0"]))? == "960\n0\n");
        ensure!(refusal(&mut kv("get", &["961"]))?.contains("key 961 is not in"));
        ensure!(run(&mut kv("range", &["959", "5000"]))? == "959\t959\n960\t960\n");
        ensure!(run(&mut kv("sum", &["5", "7"]))? == format!("{}\n", 0x4040_4040_4040_4040u64));
        ensure!(run(&mut kv("sum", &["7", "7"]))? == "0\n");
        fs::File::options()
            .write(true)
            .open(&path)?
            .write_all_at(&kv::POINTER.to_le_bytes(), 264)?;
        ensure!(refusal(&mut kv("get", &["0"]))?.contains("damaged"));
    }
    ensure!(rig.rt.status()?.direct_ops >= 4);
    Ok(())
}

fn the_bpf_commands() -> Result<()> {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../runtime/examples/count.c");
    let (object, db) = (compile(&fs::read_to_string(example)?)?, scratch().join("db"));
    run(byway().args(["kv", "create"]).arg(&db))?;
    ensure!(run(byway().args(["bpf", "check"]).arg(&object))?.starts_with("count: valid"));
    let count = |args: &[&str]| run(byway().args(["bpf", "run"]).args([&object, &db]).args(args));
    ensure!(count(&["--input", "1000", "--output", "u64"])? == "1000\n");
    ensure!(count(&["--input-hex", "ffff"])? == "5f74000000000000\n");
    ensure!(refusal(byway().args(["bpf", "check"]).arg(&db))?.contains("clang -target bpf"));
    let helper = compile("BYWAY_CHAIN(f, chain) {\n return ((int (*)(void))5)(); }")?;
    let error = refusal(byway().args(["bpf", "check"]).arg(helper))?;
    ensure!(error.contains("calls a helper") && error.contains("f.c:3"), "{error}");
    Ok(())
}
