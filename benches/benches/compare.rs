//! The cells of `byway bench` under criterion: `cargo bench --bench compare -- [FILTER] [OPTIONS]`.

use std::time::Duration;

use byway_benches::{Lab, Meter, Options, Skip, Suite, child};
use byway_volume::interrupt;
use criterion::{Criterion, SamplingMode};

fn main() -> anyhow::Result<()> {
    child::play_role_if_asked(&[]);
    let args: Vec<String> = std::env::args().skip(1).collect();
    if !args.iter().any(|arg| arg == "--bench") {
        println!("skipped: benchmarks run under `cargo bench` only");
        return Ok(());
    }
    interrupt::catch()?;
    let filters = args.into_iter().take(1).filter(|arg| !arg.starts_with('-')).collect();
    let options = Options { filters, ..Options::default() };
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(options.duration)
        .measurement_time(options.duration * 5)
        .configure_from_args()
        .with_benchmark_filter(criterion::BenchmarkFilter::AcceptAll);
    let mut lab = Lab::new(options.clone());
    for plan in Suite::select(&options)? {
        interrupt::check()?;
        let mut cell = match lab.build(&plan) {
            Err(error) if error.is::<Skip>() => {
                println!("{}: skipped: {error}", plan.name);
                continue;
            }
            cell => cell?,
        };
        cell.figures.iter().for_each(|figure| println!("{}: {figure}", plan.name));
        let meter = Meter::new(cell.charged.clone());
        let mut group = criterion.benchmark_group(&plan.name);
        group.sampling_mode(SamplingMode::Flat);
        for entry in &mut cell.entries {
            group.bench_function(&entry.name, |bencher| {
                bencher.iter_custom(|ops| {
                    // Criterion takes no errors; unwinding still removes the volume.
                    let sample = interrupt::check()
                        .map_err(Into::into)
                        .and_then(|()| entry.contender.run(ops, &meter));
                    let seconds = sample.expect("the benchmark stopped").seconds_per_op();
                    Duration::from_secs_f64(seconds * ops as f64)
                });
            });
        }
    }
    criterion.final_summary();
    Ok(())
}
