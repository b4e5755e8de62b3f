//! Narrowing a container's seccomp profile to the sockets that the hooks see.

use serde_json::{Value, json};

/// Unix, IPv4, IPv6, netlink, and packet sockets, which take NET_RAW. Others, such as vsock, SMC,
/// RDS and TIPC, leave the node without meeting the hooks. Docker's own rule, "not vsock", would
/// not do: it compares 64 bits, and the kernel reads only 32.
const FAMILIES: [u64; 5] = [1, 2, 10, 16, 17];

pub fn allows(action: &str) -> bool {
    matches!(action, "SCMP_ACT_ALLOW" | "SCMP_ACT_LOG")
}

/// Narrows a profile that denies by default. It admits nothing that it did not admit before.
pub fn narrow(profile: &mut Value) {
    if profile["defaultAction"].as_str().is_none_or(allows) {
        return;
    }
    // `socketcall` of 32-bit x86 takes the family behind a pointer, and libseccomp admits it wherever
    // `socket` is admitted, unless a rule before refuses it. runc skips a rule that acts as the default.
    let errno = if profile["defaultErrnoRet"] == libc::ENOSYS { libc::EPERM } else { libc::ENOSYS };
    let socketcall = json!({"names": ["socketcall"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno});
    let Some(rules) = profile["syscalls"].as_array_mut() else { return };
    for names in rules.iter_mut().filter_map(|rule| rule["names"].as_array_mut()) {
        names.retain(|name| name != "socketcall");
    }
    rules.insert(0, socketcall);
    let mut sockets = Vec::new();
    for rule in rules.iter_mut().filter(|rule| rule["action"].as_str().is_some_and(allows)) {
        let Some(names) = rule["names"].as_array_mut() else { continue };
        let had_socket = names.contains(&json!("socket"));
        // io_uring makes sockets with no system call for seccomp to judge.
        names.retain(|name| {
            name.as_str().is_some_and(|name| name != "socket" && !name.starts_with("io_uring"))
        });
        if had_socket {
            sockets.extend(FAMILIES.iter().filter_map(|&family| for_family(rule, family)));
        }
    }
    rules.retain(|rule| rule["names"] != json!([]));
    rules.append(&mut sockets);
}

/// `rule`, for `socket` with one family, unless it does not admit that family.
fn for_family(rule: &Value, family: u64) -> Option<Value> {
    let conditions = rule["args"].as_array().into_iter().flatten().cloned();
    let (on_family, mut others): (Vec<_>, Vec<_>) = conditions.partition(|condition| condition["index"] == 0);
    // runc reads several conditions on one argument as alternatives.
    let admitted = on_family.is_empty() || on_family.iter().any(|condition| holds(condition, family));
    others.push(json!({"index": 0, "value": family, "op": "SCMP_CMP_EQ"}));
    admitted.then(|| json!({"names": ["socket"], "action": rule["action"], "args": others}))
}

fn holds(condition: &Value, argument: u64) -> bool {
    let [value, second] = ["value", "valueTwo"].map(|key| condition[key].as_u64().unwrap_or(0));
    match condition["op"].as_str().unwrap_or_default() {
        "SCMP_CMP_EQ" => argument == value,
        "SCMP_CMP_NE" => argument != value,
        "SCMP_CMP_LT" => argument < value,
        "SCMP_CMP_LE" => argument <= value,
        "SCMP_CMP_GT" => argument > value,
        "SCMP_CMP_GE" => argument >= value,
        "SCMP_CMP_MASKED_EQ" => argument & value == second,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn narrowed(rule: Value) -> Vec<Value> {
        let mut profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [rule]});
        narrow(&mut profile);
        let (first, others) = profile["syscalls"].as_array().unwrap().split_first().unwrap();
        assert_eq!((&first["names"], &first["errnoRet"]), (&json!(["socketcall"]), &json!(libc::ENOSYS)));
        others.to_vec()
    }

    #[test]
    fn only_known_families_remain_and_io_uring_goes() {
        let names = ["read", "socket", "socketcall", "io_uring_setup"];
        let rules = narrowed(json!({"names": names, "action": "SCMP_ACT_ALLOW"}));
        assert_eq!(rules[0]["names"], json!(["read"]));
        let families: Vec<_> = rules[1..].iter().map(|rule| &rule["args"][0]["value"]).collect();
        assert_eq!(families, [1, 2, 10, 16, 17]);
    }

    #[test]
    fn a_stricter_profile_is_not_widened() {
        let kind = json!({"index": 1, "value": 1, "op": "SCMP_CMP_EQ"});
        let unix = json!({"index": 0, "value": 2, "op": "SCMP_CMP_LT"});
        let rules = narrowed(json!({"names": ["socket"], "action": "SCMP_ACT_ALLOW", "args": [unix, kind]}));
        assert_eq!(rules.len(), 1);
        assert_eq!(rules[0]["args"], json!([kind, {"index": 0, "value": 1, "op": "SCMP_CMP_EQ"}]));
    }
}
