//! The answer to one AdmissionReview.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{escapes, pod};
use crate::agent::escape::judge;
use crate::kubernetes::hold::{ANNOTATION, Ticket};
use crate::kubernetes::policies::Policies;
use crate::kubernetes::settings::{POLICY_LABEL, RUN_LABEL};
use crate::kubernetes::{Settings, one_line};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Mutate,
    /// After every webhook's changes. A pod passes if mutating it again would change nothing.
    Validate,
}

pub struct Reviewer {
    pub settings: Settings,
    pub policies: Policies,
}

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    namespace: String,
    object: serde_json::Map<String, Value>,
    /// Null when the pod is being made.
    #[serde(default)]
    old_object: Value,
}

impl Reviewer {
    pub fn review(&self, step: Step, body: &[u8]) -> Result<Value> {
        let Request { uid, namespace, object, old_object } = serde_json::from_slice::<Review>(body)?.request;
        let (object, mut warnings) = (Value::Object(object), Vec::new());
        ensure!(pod::is_well_formed(&object), "the object is not a pod");
        let mut wanted = object.clone();
        let outcome = match &old_object {
            Value::Null => self.create(step, &namespace, &mut wanted, &mut warnings),
            old => self.update(&namespace, old, &mut wanted),
        };
        let mut response = json!({"uid": uid, "allowed": true});
        let refusal = match outcome {
            Err(error) => Some(format!("{error:#}")),
            Ok(()) if wanted == object => None,
            Ok(()) if step == Step::Validate => {
                Some("another webhook undid evalguard's changes to it".into())
            }
            Ok(()) => {
                let change = |part| json!({"op": "add", "path": format!("/{part}"), "value": wanted[part]});
                response["patch"] =
                    BASE64_STANDARD.encode(json!(["metadata", "spec"].map(change)).to_string()).into();
                response["patchType"] = "JSONPatch".into();
                None
            }
        };
        if let Some(cause) = refusal {
            response["allowed"] = false.into();
            response["status"] =
                json!({"code": 403, "message": format!("evalguard refuses this pod: {cause}")});
        } else if step == Step::Validate {
            // A warning travels in a header.
            response["warnings"] = warnings.iter().map(|text| one_line(text)).collect();
        }
        Ok(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
    }

    fn create(&self, step: Step, namespace: &str, pod: &mut Value, warnings: &mut Vec<String>) -> Result<()> {
        let labels = pod::labels(pod);
        let Some(name) = self.settings.select(namespace, &labels) else { return Ok(()) };
        self.settings.require_eval_namespace(namespace)?;
        // A ConfigMap reaches each pod in its own time, so the node's agent has the last word.
        let policy = self.policies.get(name).unwrap_or_else(|error| {
            warnings.push(format!("evalguard holds this pod until it has its policy: {error:#}"));
            Default::default()
        });

        // Only our own mutation's ticket reaches validation: one that a pod brings is replaced.
        let earlier = Ticket::parse(pod::annotation(pod)).ok();
        let hold = match &earlier {
            Some(earlier) if step == Step::Validate => earlier.hold.clone(),
            _ => hex::encode(crate::sys::random::<12>()).try_into()?,
        };
        let mut ticket = pod::ticket(pod, hold)?;
        let mut found = escapes::of_pod(&pod["spec"], &self.settings);
        found.extend(pod::containers(&pod["spec"]).flat_map(escapes::of_container));
        // A pod that nothing could cover is kept, and never runs, so that it can be asked why.
        let uncovered = judge(found.iter().filter(|escape| escape.name.is_none()).cloned(), &policy).err();
        ticket.refused =
            earlier.and_then(|earlier| earlier.refused).or(uncovered.map(|error| error.to_string()));
        match &ticket.refused {
            Some(cause) => warnings.push(format!("evalguard will never let this pod start: {cause}")),
            None => _ = judge(found, &policy)?,
        }

        pod::hold_pod(pod, &ticket);
        for kind in pod::CONTAINERS {
            let containers = pod["spec"].get_mut(kind).and_then(Value::as_array_mut).into_iter().flatten();
            containers.for_each(|container| pod::hold_container(container, &ticket));
        }
        Ok(())
    }

    /// Of all that matters here, only labels, annotations and ephemeral containers can change.
    fn update(&self, namespace: &str, old: &Value, pod: &mut Value) -> Result<()> {
        let (before, after) = (pod::labels(old), pod::labels(pod));
        let selected = self.settings.select(namespace, &before);
        ensure!(
            selected == self.settings.select(namespace, &after)
                && pod::annotation(old) == pod::annotation(pod)
                && (selected.is_none() || before.get(RUN_LABEL) == after.get(RUN_LABEL)),
            "its policy and run are chosen when it is made, so {POLICY_LABEL}, {RUN_LABEL}, {ANNOTATION} \
             and the labels that a rule selects by cannot change: make a new pod"
        );
        let Some(name) = selected else { return Ok(()) };
        let list = pod["spec"].get_mut("ephemeralContainers").and_then(Value::as_array_mut);
        let is_new = |container: &&mut Value| {
            pod::items(&old["spec"]["ephemeralContainers"]).all(|old| old["name"] != container["name"])
        };
        for container in list.into_iter().flatten().filter(is_new) {
            judge(escapes::of_container(container), &self.policies.get(name).unwrap_or_default())?;
            pod::hold_container(container, &Ticket::parse(pod::annotation(old))?);
        }
        Ok(())
    }
}
