//! The chart and the image, on a real kubelet, API server and containerd.

mod admission;
mod chart;
mod guarded;
mod outage;
mod site;
mod upgrade;

use std::time::Instant;

use site::Site;

type Scene = (&'static str, fn(&Site));

macro_rules! scenes {
    ($($scene:path),+ $(,)?) => { &[$((stringify!($scene), $scene as fn(&Site))),+] };
}

/// A cluster is too slow to start for each test, so one lives through them all. Those of one act run
/// at the same time.
#[test]
fn a_cluster_from_install_to_uninstall() {
    let acts: [&[Scene]; 8] = [
        scenes![site::install],
        scenes![
            guarded::a_pod_is_guarded_from_its_first_instruction,
            guarded::a_pod_reaches_an_allowed_service_and_nothing_else_in_the_cluster,
            guarded::a_pod_has_tokens_and_never_a_real_credential,
            guarded::a_rule_selects_whatever_the_label_says,
            guarded::restarts_keep_the_budget_and_a_trip_is_an_event,
            guarded::a_jobs_pods_share_its_run_and_their_logs_are_signed_and_shipped,
            guarded::a_policy_reloads_and_a_bad_one_changes_nothing,
            guarded::a_frozen_or_killed_pod_stays_so_and_can_be_deleted,
            admission::other_pods_are_left_alone_and_older_ones_are_unguarded,
            admission::ways_of_escape_are_refused,
            admission::a_pod_that_cannot_be_covered_says_why,
        ],
        scenes![outage::pods_are_held_while_the_agent_is_hung],
        scenes![outage::pods_are_held_while_the_agent_is_dead],
        scenes![outage::the_agent_is_not_ready_without_nri],
        scenes![outage::only_selected_pods_need_the_webhook],
        scenes![upgrade::an_upgrade_under_traffic_leaves_no_moment_unguarded],
        scenes![upgrade::uninstalling_leaves_nothing],
    ];
    let (start, site) = (Instant::now(), Site::new());
    for act in acts {
        std::thread::scope(|scope| {
            for &(name, scene) in act {
                let site = &site;
                let play = move || {
                    scene(site);
                    eprintln!("{:>4} s  {name}", start.elapsed().as_secs());
                };
                std::thread::Builder::new().name(name.into()).spawn_scoped(scope, play).unwrap();
            }
        });
    }
}
