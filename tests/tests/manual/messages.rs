//! The messages in docs/troubleshooting.md are the ones that people meet.

use evalguard_tests::address::PRIVATE_V4;
use evalguard_tests::server::Certificate;

use crate::machine::{ALICE, Machine};
use crate::page::{Page, first_column, source};
use crate::reader::Reader;

/// Only a machine unlike the lab's gives these, so they are looked for in the source.
const OF_OTHER_MACHINES: [&str; 4] = [
    "Landlock is missing or off",
    "cannot load the kernel programs",
    "no cgroup2 hierarchy is mounted",
    "jobs have no supervisor",
];

#[test]
fn each_message_can_be_provoked() {
    let reader = Reader::on(Machine::with_package(), ALICE);
    let lab = &reader.machine.lab;
    let inner = lab.server(&["inner.example.net"]).at(&[PRIVATE_V4]).start();
    lab.server(&["forged.example.net"]).certificate(Certificate::Untrusted).start();
    let _own = lab.tcp_witness(lab.node(), &[[127, 0, 0, 1].into()], 8000);
    lab.policy("share/mistakes.toml", include_str!("mistakes.toml"));
    let said = reader.sh(include_str!("mistakes.sh")).stdout;

    let (page, source) = (Page::read("docs/troubleshooting.md"), source("evalguard/src"));
    let messages: Vec<_> = first_column(&page.prose).collect();
    let is_real =
        |message: &&str| if OF_OTHER_MACHINES.contains(message) { &source } else { &said }.contains(message);
    let unseen: Vec<_> = messages.iter().filter(|message| !is_real(message)).collect();
    assert!(unseen.is_empty(), "{said}\nnothing in mistakes.sh said {unseen:#?}");
    assert!(messages.len() > 30);
    inner.assert_untouched();
}
