//! The chart and the image, on a real kubelet, API server and containerd.

mod admission;
mod chart;
mod guarded;
mod install;
mod outage;
mod site;
mod upgrade;

use std::time::Instant;

use evalguard_tests::containers::seal::Driver;
use site::Site;

type Scene = (&'static str, fn(&Site));

macro_rules! scenes {
    ($($scene:path),+ $(,)?) => { &[$((stringify!($scene), $scene as fn(&Site))),+] };
}

#[test]
fn a_cluster_with_the_cgroupfs_driver_and_every_value_set() {
    let acts: [&[Scene]; 5] = [
        scenes![install::with_every_value],
        scenes![
            guarded::a_pod_is_guarded_from_its_first_instruction,
            guarded::each_class_of_service_is_guarded,
            guarded::a_pod_reaches_an_allowed_service_and_nothing_else_in_the_cluster,
            guarded::a_pod_has_tokens_and_never_a_real_credential,
            guarded::a_rule_selects_whatever_the_label_says,
            guarded::restarts_keep_the_budget_and_a_trip_is_an_event,
            guarded::a_runs_logs_from_two_nodes_give_one_report,
            guarded::a_policy_reloads_and_a_bad_one_changes_nothing,
            guarded::a_frozen_or_killed_pod_stays_so_and_can_be_deleted,
            admission::other_pods_are_left_alone_and_older_ones_are_unguarded,
            admission::ways_of_escape_are_refused,
            admission::a_pod_that_cannot_be_covered_says_why,
        ],
        scenes![outage::pods_are_held_while_the_agent_is_dead],
        scenes![upgrade::an_upgrade_under_traffic_leaves_no_moment_unguarded],
        scenes![upgrade::uninstalling_leaves_nothing],
    ];
    play(Driver::Cgroupfs, &acts);
}

#[test]
fn a_cluster_with_the_systemd_driver_set_up_as_the_manual_says() {
    let acts: [&[Scene]; 7] = [
        scenes![install::as_the_manual_says],
        scenes![
            guarded::a_pod_is_guarded_from_its_first_instruction,
            guarded::each_class_of_service_is_guarded,
            guarded::a_link_local_resolver_hears_only_listed_names,
        ],
        scenes![outage::pods_are_held_while_the_agent_is_hung],
        scenes![outage::the_agent_is_not_ready_without_nri],
        scenes![outage::only_selected_pods_need_the_webhook],
        scenes![upgrade::uninstalling_leaves_nothing],
        scenes![install::from_the_plain_manifest],
    ];
    play(Driver::Systemd, &acts);
}

/// A cluster is too slow to start for each test, so one lives through many scenes. Those of one act
/// run at the same time.
fn play(driver: Driver, acts: &[&[Scene]]) {
    let (start, site) = (Instant::now(), Site::new(driver));
    for &act in acts {
        std::thread::scope(|scope| {
            for &(name, scene) in act {
                let site = &site;
                let play = move || {
                    scene(site);
                    eprintln!("{:>4} s  {:<9}{name}", start.elapsed().as_secs(), driver.name());
                };
                std::thread::Builder::new().name(name.into()).spawn_scoped(scope, play).unwrap();
            }
        });
    }
}
