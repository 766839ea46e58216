//! The performance targets of the embedded engine, and the verdict on each.

use anyhow::Result;
use serde::Serialize;

use crate::contender::{Contender, EMBEDDED, PEERS};
use crate::figures::Metric::{self, Bandwidth, Calls, Hits, Mean, Memory, P99};
use crate::session::{Heat, Results};
use crate::workload::Workload;

/// What the engine's figure is held against.
#[derive(Clone, Copy, PartialEq)]
enum Reference {
    BestPeer,
    /// The raw device on a workload.
    RawDevice(&'static str),
    /// The engine itself on another workload.
    Own(&'static str),
    /// A bound, in the metric's unit.
    Limit(f64),
}
use Reference::{BestPeer, Limit, Own, RawDevice};

/// Each row is a workload, a metric, a reference, and how many times better the engine must be.
const TARGETS: &[(&str, Metric, Reference, f64)] = &[
    ("partial", Mean, BestPeer, 166.0),
    ("partial", Calls, BestPeer, 20.0),
    ("partial-sustained", Calls, BestPeer, 5.0),
    ("random-4k", Calls, BestPeer, 5.0),
    ("random-4k-sustained", Calls, BestPeer, 3.0),
    ("append-4k", Calls, BestPeer, 4.0),
    ("stream-1m", Calls, BestPeer, 1.2),
    ("stream-1m", Calls, RawDevice("stream-1m"), 0.9),
    ("mixed-2-threads", Calls, BestPeer, 1.2),
    ("mixed-2-threads", Calls, RawDevice("mixed-2-threads"), 0.9),
    ("stream-6g", Memory, Limit(128.0), 1.0),
    ("fsync-4k", Calls, BestPeer, 2.3),
    ("fsync-beside-bulk", P99, BestPeer, 2.0),
    ("small-files", Calls, BestPeer, 5.0),
    ("fileserver", Calls, BestPeer, 2.0),
    ("varmail", Calls, BestPeer, 2.0),
    ("in-memory-2-threads", Calls, Own("in-memory-1-thread"), 1.7),
    ("scan-1m", Bandwidth, BestPeer, 1.2),
    ("scan-1m", Bandwidth, RawDevice("scan-1m"), 0.9),
    ("scan-64k", Bandwidth, BestPeer, 1.2),
    ("scan-64k", Bandwidth, RawDevice("scan-1m"), 0.9),
    ("cached-read", Calls, BestPeer, 2.0),
    ("cold-read", Calls, BestPeer, 0.95),
    ("cold-read-64", Calls, RawDevice("cold-read-64"), 0.8),
    ("checkpoint", Calls, BestPeer, 1.3),
    ("restart", Calls, BestPeer, 1.3),
    ("webproxy", Calls, BestPeer, 1.3),
    ("hot-set", Hits, Limit(95.0), 1.0),
];

pub struct Goal {
    pub workload: String,
    metric: Metric,
    reference: Reference,
    ratio: f64,
}

pub fn targets() -> Vec<Goal> {
    let goal = |&(workload, metric, reference, ratio): &(&str, _, _, _)| Goal {
        workload: workload.into(),
        metric,
        reference,
        ratio,
    };
    TARGETS.iter().map(goal).collect()
}

/// No write shape may be slower than the best peer.
pub fn sweep() -> Vec<Goal> {
    let goal = |workload: Workload| Goal {
        workload: workload.to_string(),
        metric: Calls,
        reference: BestPeer,
        ratio: 1.0,
    };
    Workload::sweep().map(goal).collect()
}

/// What must run to judge `goals`. Any `chosen` contenders run instead of the needed ones.
pub fn heats(goals: &[Goal], chosen: &[Contender]) -> Result<Vec<Heat>> {
    let mut needs: Vec<(&str, Vec<Contender>)> = Vec::new();
    for goal in goals {
        let rivals = match goal.reference {
            BestPeer => PEERS.map(|peer| (goal.workload.as_str(), peer)).to_vec(),
            RawDevice(workload) => vec![(workload, Contender::Raw)],
            Own(other) => vec![(other, EMBEDDED)],
            Limit(_) => Vec::new(),
        };
        for (workload, contender) in [(goal.workload.as_str(), EMBEDDED)].into_iter().chain(rivals)
        {
            match needs.iter_mut().find(|(other, _)| *other == workload) {
                Some((_, contenders)) => contenders.push(contender),
                None => needs.push((workload, vec![contender])),
            }
        }
    }
    let heat = |(workload, needed): (&str, Vec<Contender>)| {
        let mut contenders = Vec::new();
        for contender in if chosen.is_empty() { &needed } else { chosen } {
            if !contenders.contains(contender) {
                contenders.push(contender.clone());
            }
        }
        Ok(Heat { workload: workload.parse()?, contenders })
    };
    needs.into_iter().map(heat).collect()
}

#[derive(Serialize)]
pub struct Verdict {
    pub workload: String,
    pub metric: &'static str,
    pub ours: Option<f64>,
    pub against: String,
    pub theirs: Option<f64>,
    /// How many times better the engine is; `None` if either side did not run.
    pub ratio: Option<f64>,
    pub target: f64,
    pub met: Option<bool>,
}

impl Verdict {
    /// On a figure that is held against one other.
    pub fn new(
        workload: &str,
        metric: Metric,
        ours: f64,
        against: (&str, f64),
        target: f64,
    ) -> Self {
        let ratio = metric.advantage(ours, against.1);
        Self {
            workload: workload.into(),
            metric: metric.heading(),
            ours: Some(ours),
            against: against.0.into(),
            theirs: Some(against.1),
            ratio: Some(ratio),
            target,
            met: Some(ratio >= target),
        }
    }
}

impl Goal {
    pub fn judge(&self, results: &Results) -> Verdict {
        let metric = self.metric;
        let value = |workload, contender| results.outcome(workload)?.value(&contender, metric);
        let (against, theirs) = match self.reference {
            BestPeer => match results.outcome(&self.workload).and_then(|o| o.best_peer(metric)) {
                Some((peer, value)) => (peer.to_string(), Some(value)),
                None => ("best peer".into(), None),
            },
            RawDevice(workload) => ("raw".into(), value(workload, Contender::Raw)),
            Own(other) => (other.into(), value(other, EMBEDDED)),
            Limit(limit) => ("limit".into(), Some(limit)),
        };
        let ours = value(&self.workload, EMBEDDED);
        let ratio = ours.zip(theirs).map(|(ours, theirs)| metric.advantage(ours, theirs));
        Verdict {
            workload: self.workload.clone(),
            metric: metric.heading(),
            ours,
            against,
            theirs,
            ratio,
            target: self.ratio,
            met: ratio.map(|ratio| ratio >= self.ratio),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::figures::Figures;
    use crate::session::{Entry, Outcome};

    /// The verdicts on `partial`, from each contender's seconds and mean latency in each round.
    fn verdicts(entries: &[(&str, &[(f64, f64)])]) -> Vec<(String, Option<f64>, Option<bool>)> {
        let figures =
            |&(seconds, mean_ns)| Figures { calls: 1, seconds, mean_ns, ..Figures::default() };
        let entries = entries.iter().map(|(contender, rounds)| Entry {
            contender: contender.to_string(),
            earlier: false,
            rounds: rounds.iter().map(figures).collect(),
        });
        let outcome =
            Outcome { workload: "partial".into(), failure: None, entries: entries.collect() };
        let machine = crate::machine::describe().unwrap();
        let results = Results { machine, device: None, workloads: vec![outcome] };
        let verdicts = targets().into_iter().take(2).map(|goal| goal.judge(&results));
        verdicts.map(|verdict| (verdict.against, verdict.ratio, verdict.met)).collect()
    }

    #[test]
    fn the_best_round_is_held_against_the_best_peer_for_that_metric() {
        let verdicts = verdicts(&[
            ("embedded", &[(1.0, 500.0), (0.25, 1000.0)]),
            ("xfs", &[(8.0, 100_000.0)]),
            ("ext4", &[(16.0, 200_000.0), (4.0, 200_000.0)]),
            ("direct", &[(0.1, 100.0)]),
        ]);
        assert_eq!(verdicts[0], ("xfs".into(), Some(200.0), Some(true)));
        assert_eq!(verdicts[1], ("ext4".into(), Some(16.0), Some(false)));
    }

    #[test]
    fn a_row_without_a_peer_is_not_judged() {
        assert_eq!(verdicts(&[("embedded", &[(1.0, 1.0)])])[0].2, None);
    }

    #[test]
    fn each_workload_runs_once_with_all_that_its_rows_need() {
        let heats = heats(&targets(), &[]).unwrap();
        let contenders = |name: &str| -> Vec<usize> {
            let named = heats.iter().filter(|heat| heat.workload.to_string() == name);
            named.map(|heat| heat.contenders.len()).collect()
        };
        assert_eq!(contenders("partial"), [4]);
        assert_eq!(contenders("stream-1m"), [5]);
        assert_eq!(contenders("in-memory-1-thread"), [1]);
    }
}
