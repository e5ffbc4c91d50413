//! Runs `count.c` on a database: once blocking, then ten times at once on a queue.
//!
//! ```sh
//! byway kv create keys.db
//! clang -target bpf -O2 -g -I crates/bpf-chains/include -c crates/runtime/examples/count.c
//! cargo run --example chain count.o keys.db
//! ```

use std::io;

use byway::chain::{Function, RunChain};

fn main() -> io::Result<()> {
    let [_, object, database] = &std::env::args_os().collect::<Vec<_>>()[..] else {
        return Err(io::Error::other("usage: chain OBJECT DATABASE"));
    };
    let count = Function::link(&std::fs::read(object)?)?;
    let runtime = byway::Runtime::new()?;
    let file = runtime.open(database)?;

    let mut result = [0; 8];
    file.run_chain(count.request(0, 512, &u64::MAX.to_le_bytes()), &mut result)?;
    println!("{} keys, on the route {}", u64::from_le_bytes(result), file.route());

    let limit = |slot: usize| 10u64.pow(slot as u32);
    let mut queue = runtime.queue(10, 8)?;
    for slot in 0..10 {
        queue.chain(slot, &file, count.request(0, 512, &limit(slot).to_le_bytes()))?;
    }
    while let Some(done) = queue.wait() {
        result.copy_from_slice(&queue.buffer(done.slot)[..done.result?]);
        println!("{} below {}", u64::from_le_bytes(result), limit(done.slot));
    }
    Ok(())
}
