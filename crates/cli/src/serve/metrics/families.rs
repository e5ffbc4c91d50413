//! The daemon's status as Prometheus's metric families.

use byway::{Status, Traffic, VolumeStatus};
use byway_nvme::control::{MirrorHealth, PollerStatus};
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

/// The histograms' bounds are the powers of two of nanoseconds in this range: 512 ns to 4 s.
const BOUNDS: std::ops::RangeInclusive<u32> = 9..=32;
const ROUTES: (&str, [&str; 2]) = ("route", ["direct", "kernel"]);
const DIRECTIONS: (&str, [&str; 2]) = ("direction", ["read", "write"]);

type Labels = Vec<LabelPair>;

/// The families that have samples.
pub fn of(status: &Status) -> Vec<MetricFamily> {
    let ops = counters(&[], ROUTES, [status.direct_ops, status.kernel_ops]);
    let help = "Commands since the daemon started.";
    let mut families = vec![family("byway_ops_total", MetricType::COUNTER, help, ops)];

    let cache = &status.cache;
    let reads = counters(&[], ("result", ["hit", "miss"]), [cache.hits, cache.misses]);
    let help = "Reads that looked in the read cache.";
    families.push(family("byway_cache_reads_total", MetricType::COUNTER, help, reads));
    for (name, help, bytes) in [
        ("byway_cache_bytes", "Memory that the read cache holds.", cache.bytes),
        ("byway_cache_limit_bytes", "Memory that it may hold now.", cache.limit_bytes),
    ] {
        families.push(family(name, MetricType::GAUGE, help, [gauge(Vec::new(), bytes as f64)]));
    }

    families.extend(health(status).into_iter().chain(pollers(status)).chain(mirrors(status)));

    let tenants = status.tenants.iter().map(|it| (vec![label("tenant", &it.name)], &it.traffic));
    families.extend(traffic("tenant", &tenants.collect::<Vec<_>>()));
    let clients = status.clients.iter().map(|it| {
        let labels = [label("tenant", &it.tenant), label("pid", it.pid), label("client", it.id)];
        (labels.into(), &it.traffic)
    });
    families.extend(traffic("client", &clients.collect::<Vec<_>>()));
    let files = status.files.iter().map(|it| {
        // Deleted files can have the same path.
        (vec![label("path", &it.path), label("inode", it.inode)], &it.traffic)
    });
    let files: Vec<_> = files.collect();
    families.extend(traffic("file", &files));

    let direct = files.into_iter().zip(&status.files);
    let direct = direct.map(|((labels, _), file)| flag(labels, file.route.is_direct()));
    let help = "Whether the file is on the direct route.";
    families.push(family("byway_file_direct", MetricType::GAUGE, help, direct));
    families.retain(|family| !family.get_metric().is_empty());
    families
}

/// Errors, revocations, and whether the settings and each folder are in use.
fn health(status: &Status) -> [MetricFamily; 5] {
    let errors = status.tenants.iter().flat_map(|tenant| {
        let (kinds, it) = (("kind", ["io", "no_space", "limit", "other"]), tenant.errors);
        counters(&[label("tenant", &tenant.name)], kinds, [it.io, it.no_space, it.limit, it.other])
    });
    let (causes, it) = (("cause", ["opened", "paused", "other"]), status.revocations);
    let revocations = counters(&[], causes, [it.opened, it.paused, it.other]);
    let volumes = |value: fn(&VolumeStatus) -> bool| {
        status.volumes.iter().map(move |it| flag(vec![label("dir", &it.dir)], value(it)))
    };
    let up = volumes(|it| it.missing.is_none() && it.unsupported.is_none() && !it.stopped);
    let settings = [flag(Vec::new(), status.reload_error.is_none())];
    let (counter, gauge) = (MetricType::COUNTER, MetricType::GAUGE);
    [
        family(
            "byway_tenant_errors_total",
            counter,
            "Failed commands, and refusals at a limit.",
            errors,
        ),
        family(
            "byway_revocations_total",
            counter,
            "Open files taken off the direct route.",
            revocations,
        ),
        family("byway_volume_up", gauge, "Whether the folder is there, supported and running.", up),
        family("byway_volume_paused", gauge, "Whether it is paused.", volumes(|it| it.paused)),
        family(
            "byway_last_reload_successful",
            gauge,
            "Whether the settings are all in force.",
            settings,
        ),
    ]
}

fn pollers(status: &Status) -> [MetricFamily; 3] {
    let each = |sample: fn(Labels, &PollerStatus) -> Metric| {
        let pollers = status.pollers.iter().enumerate();
        pollers.map(move |(index, it)| sample(vec![label("poller", index)], it))
    };
    let busy = each(|labels, it| counter(labels, it.busy_ns as f64 / 1e9));
    let cpu = each(|labels, it| counter(labels, it.cpu_ns as f64 / 1e9));
    let queues = each(|labels, it| gauge(labels, it.queues as f64));
    [
        family(
            "byway_poller_busy_seconds_total",
            MetricType::COUNTER,
            "Time with work to do.",
            busy,
        ),
        family(
            "byway_poller_cpu_seconds_total",
            MetricType::COUNTER,
            "Processor time, spinning included.",
            cpu,
        ),
        family("byway_poller_queues", MetricType::GAUGE, "Queue pairs.", queues),
    ]
}

fn mirrors(status: &Status) -> [MetricFamily; 3] {
    let gauges = |name, help, value: fn(MirrorHealth) -> u64| {
        let metrics = status.mirrors.iter().map(|it| {
            let labels =
                [label("tenant", &it.tenant), label("client", it.client), label("disk", &it.disk)];
            gauge(labels.into(), value(it.health) as f64)
        });
        family(name, MetricType::GAUGE, help, metrics)
    };
    [
        gauges("byway_mirror_degraded", "Whether a leg has missed writes.", |it| {
            it.degraded.into()
        }),
        gauges("byway_mirror_failed", "Whether a leg is out of use.", |it| it.failed.into()),
        gauges("byway_mirror_resync_bytes", "What is left to compare and copy.", |it| {
            it.resync_bytes
        }),
    ]
}

fn traffic(subject: &str, series: &[(Labels, &Traffic)]) -> [MetricFamily; 4] {
    let totals = |name: &str, help, kinds, values: fn(&Traffic) -> [u64; 2]| {
        let metrics = series.iter().flat_map(|(labels, it)| counters(labels, kinds, values(it)));
        family(&format!("byway_{subject}_{name}_total"), MetricType::COUNTER, help, metrics)
    };
    [
        totals("ops", "Commands.", ROUTES, |it| [it.direct_ops, it.kernel_ops]),
        totals("transfers", "Reads and writes.", DIRECTIONS, |it| [it.reads, it.writes]),
        totals("bytes", "Bytes moved.", DIRECTIONS, |it| [it.read_bytes, it.written_bytes]),
        family(
            &format!("byway_{subject}_latency_seconds"),
            MetricType::HISTOGRAM,
            "Time in the device, estimated from a sample of commands.",
            series.iter().map(|(labels, it)| latency(labels, it)),
        ),
    ]
}

fn gauge(labels: Labels, value: f64) -> Metric {
    let (mut metric, mut gauge) = (Metric::from_label(labels), Gauge::default());
    gauge.set_value(value);
    metric.set_gauge(gauge);
    metric
}

fn flag(labels: Labels, value: bool) -> Metric {
    gauge(labels, u8::from(value).into())
}

fn counter(labels: Labels, value: f64) -> Metric {
    let (mut metric, mut counter) = (Metric::from_label(labels), Counter::default());
    counter.set_value(value);
    metric.set_counter(counter);
    metric
}

/// Counters that one more label tells apart.
fn counters<const N: usize>(
    labels: &[LabelPair],
    (name, kinds): (&str, [&str; N]),
    values: [u64; N],
) -> [Metric; N] {
    std::array::from_fn(|index| {
        counter([labels, &[label(name, kinds[index])]].concat(), values[index] as f64)
    })
}

fn latency(labels: &[LabelPair], traffic: &Traffic) -> Metric {
    let counts = &traffic.latency.0;
    let within = |ns: u64| counts.range(..=ns).map(|(_, count)| count).sum::<u64>();
    let buckets = BOUNDS.map(|power| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound((1u64 << power) as f64 / 1e9);
        bucket.set_cumulative_count(within(1 << power));
        bucket
    });
    let total_ns = counts.iter().fold(0.0, |sum, (ns, count)| sum + *ns as f64 * *count as f64);
    let mut histogram = Histogram::default();
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(within(u64::MAX));
    histogram.set_sample_sum(total_ns / 1e9);
    let mut metric = Metric::from_label(labels.into());
    metric.set_histogram(histogram);
    metric
}

fn label(name: &str, value: impl ToString) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.into());
    pair.set_value(value.to_string());
    pair
}

fn family(
    name: &str,
    kind: MetricType,
    help: &str,
    metrics: impl IntoIterator<Item = Metric>,
) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_name(name.into());
    family.set_field_type(kind);
    family.set_help(help.into());
    family.set_metric(metrics.into_iter().collect());
    family
}
