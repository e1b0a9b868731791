use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn log_of(writes: &[(u64, u8, Operation)]) -> String {
    let write = |(index, (time, token, operation)): (usize, &(u64, u8, Operation))| {
        let line = operation_line(&format!("t:{token}"), operation);
        format!("{FORMAT} {time} {}\n{line}", index + 1)
    };
    writes.iter().enumerate().map(write).collect()
}

/// Each token keeps to one mode, as a handle does. Times mostly rise, and sometimes step back.
fn writes() -> impl Strategy<Value = Vec<(u64, u8, Operation)>> {
    let write = (0..12u64, 0..10u8, 0..8u8, 0..60u64, 0..3u64);
    prop::collection::vec(write, 1..60).prop_map(|writes| {
        let build =
            |(index, (jitter, token, kind, duration, third)): (usize, (_, u8, _, _, u64))| {
                let time: u64 = index as u64 * 4 + jitter + 1;
                let modes = [Mode::Exclusive, Mode::Shared, Mode::Permits(2)];
                let operation = match kind {
                    0 => Operation::Renew { lease: duration },
                    1 | 2 => Operation::Release { keep: third * 5 },
                    3 => Operation::Cancel { duration: third },
                    _ => Operation::Acquire {
                        mode: modes[usize::from(token) % 3],
                        lease: duration + 1,
                        place: third * 10,
                        arrived: third / 2 * duration,
                        process: Holder {
                            host: "it's\n主机 \\%".to_owned(),
                            pid: token.into(),
                        },
                    },
                };
                (time, token, operation)
            };
        writes.into_iter().enumerate().map(build).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn compacting_any_start_of_a_log_changes_no_later_result(writes in writes(), cut in 0..60usize) {
        let whole = log_of(&writes);
        let start = log_of(&writes[..cut % writes.len()]);
        let compacted = summary(&replay(&start, None).unwrap().state) + &whole[start.len()..];
        let last = Some(writes.len() as u64);
        let [before, after] = [whole, compacted].map(|log| replay(&log, last).unwrap());
        prop_assert!(before.results.is_some());
        prop_assert_eq!((before.state, before.results), (after.state, after.results));
    }

    /// The leases are tracked from the results alone, as the processes see them.
    #[test]
    fn leases_overlap_only_where_their_modes_allow_it(writes in writes()) {
        let mut leases: Vec<(u8, Mode, u64)> = Vec::new();
        for (index, (time, token, operation)) in writes.iter().enumerate() {
            let replayed = replay(&log_of(&writes[..=index]), Some(index as u64 + 1)).unwrap();
            leases.retain(|&(_, _, until)| until > *time);
            let own = leases.iter().position(|(other, ..)| other == token);
            match (operation, own) {
                _ if replayed.results != Some(vec![true]) => {}
                (Operation::Acquire { lease, .. } | Operation::Renew { lease }, Some(own)) => {
                    leases[own].2 = leases[own].2.max(time + lease);
                }
                (Operation::Acquire { mode, lease, .. }, None) => {
                    prop_assert!(leases.iter().all(|(_, other, _)| other == mode));
                    prop_assert!(leases.len() < mode.capacity());
                    leases.push((*token, *mode, time + lease));
                }
                (Operation::Release { keep: 0 }, Some(own)) => drop(leases.remove(own)),
                (Operation::Release { keep }, Some(own)) => {
                    let stored = replayed.state.holders[&format!("t:{token}")].until;
                    prop_assert!(stored == time + keep || stored == leases[own].2);
                    leases[own].2 = stored;
                }
                _ => prop_assert!(false, "{operation:?} succeeded without a lease"),
            }
        }
    }
}

/// A change that fails this test is a change of the stored format.
#[test]
fn a_log_in_format_1_leads_to_the_same_state_in_every_release() {
    let log = "dl1 0 0\n\
        kept a:0 p2 10 150 2 7@web%201\n\
        cancelled z:0 900\n\
        dl1 100 4\nacquire b:0 p2 500 0 0 8@web2\nacquire c:0 x 500 300 0 9@\n\
        dl1 110 6\nacquire d:0 s 500 300 90 9@web3\nacquire z:0 p2 500 300 0 9@web3\n\
        dl1 200 8\nrenew b:0 450\nrenew a:0 450\nacquire e:0 p2 500 0 0 9@web3\n\
        dl1 210 10\nrelease b:0 40\ncancel b:0 30\n";
    let expected = "dl1 0 0\n\
        kept b:0 p2 100 250 8 8@web2\n\
        waiter d:0 s 90 410 6 9@web3\n\
        waiter c:0 x 100 400 4 9@\n\
        cancelled b:0 240\n\
        cancelled z:0 900\n";
    let replayed = replay(log, Some(8)).unwrap();
    assert_eq!(summary(&replayed.state), expected);
    assert_eq!(replayed.results, Some(vec![true, false, false]));
}

#[test]
fn a_log_that_is_not_in_the_format_is_refused() {
    for log in [
        "dl2 1 2\n",
        "renew a:0 5\n",
        "dl1 1 2\nsteal a:0\n",
        "dl1 1 2\nrenew a:0 5 6\n",
        "dl1 1 2\nrenew a:0 -5\n",
        "dl1 1 2\nrenew a'0 5\n",
        "dl1 1 2\r\n",
    ] {
        assert!(replay(log, None).is_err(), "{log:?}");
    }
}
