//! An optimizer in the manifest. What format 1 does not have is left out while it is unused.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::optim::{MomentFormat, Optimizer, UpdateRule};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct OptimizerRecord {
    /// It gets every key that is not named here, and refuses those that it does not know.
    #[serde(flatten)]
    rule: RuleRecord,
    rate: f64,
    weight_decay: f64,
    #[serde(default, skip_serializing_if = "is_default")]
    maximize: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    moments: MomentsRecord,
    #[serde(default, skip_serializing_if = "is_default")]
    average_decay: Option<f64>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
enum MomentsRecord {
    #[default]
    #[serde(rename = "f32")]
    F32,
    #[serde(rename = "16bit")]
    Bits16,
    #[serde(rename = "8bit")]
    Bits8,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Defines the stored form of each [`UpdateRule`]. The fields after a semicolon came with format 2.
macro_rules! rules {
    ($($rule:ident { $($field:ident: $type:ty),* $(; $($later:ident: $later_type:ty),*)? })*) => {
        #[derive(Clone, Copy, Serialize, Deserialize)]
        #[serde(deny_unknown_fields, tag = "rule", rename_all = "lowercase")]
        enum RuleRecord {$(
            $rule {
                $($field: $type,)*
                $($(#[serde(default, skip_serializing_if = "is_default")] $later: $later_type,)*)?
            },
        )*}

        impl RuleRecord {
            fn new(rule: UpdateRule) -> Self {
                match rule {$(
                    UpdateRule::$rule { $($field,)* $($($later,)*)? } => {
                        Self::$rule { $($field,)* $($($later,)*)? }
                    }
                )*}
            }

            fn decode(self) -> UpdateRule {
                match self {$(
                    Self::$rule { $($field,)* $($($later,)*)? } => {
                        UpdateRule::$rule { $($field,)* $($($later,)*)? }
                    }
                )*}
            }
        }
    };
}

rules! {
    Sgd { momentum: f64, dampening: f64, nesterov: bool }
    Adam { beta1: f64, beta2: f64, eps: f64, decoupled: bool; amsgrad: bool }
    Adagrad { eps: f64; rate_decay: f64, initial_sum: f64 }
    NAdam { beta1: f64, beta2: f64, eps: f64, momentum_decay: f64, decoupled: bool }
    RAdam { beta1: f64, beta2: f64, eps: f64, decoupled: bool }
    RmsProp { alpha: f64, eps: f64, momentum: f64, centered: bool }
    Lion { beta1: f64, beta2: f64 }
}

impl OptimizerRecord {
    pub(super) fn new(optimizer: &Optimizer) -> Self {
        let Optimizer { rule, rate, weight_decay, maximize, moment_format, average_decay } =
            *optimizer;
        let moments = match moment_format {
            MomentFormat::F32 => MomentsRecord::F32,
            MomentFormat::Bits16 => MomentsRecord::Bits16,
            MomentFormat::Bits8 => MomentsRecord::Bits8,
        };
        Self { rule: RuleRecord::new(rule), rate, weight_decay, maximize, moments, average_decay }
    }

    pub(super) fn needs_format_2(&self) -> bool {
        let is_first_rule = matches!(
            self.rule,
            RuleRecord::Sgd { .. }
                | RuleRecord::Adam { amsgrad: false, .. }
                | RuleRecord::Adagrad { rate_decay: 0.0, initial_sum: 0.0, .. }
        );
        !is_first_rule || !is_default(&(self.maximize, self.moments, self.average_decay))
    }

    pub(super) fn decode(self) -> Result<Optimizer> {
        let Self { rule, rate, weight_decay, maximize, moments, average_decay } = self;
        let moment_format = match moments {
            MomentsRecord::F32 => MomentFormat::F32,
            MomentsRecord::Bits16 => MomentFormat::Bits16,
            MomentsRecord::Bits8 => MomentFormat::Bits8,
        };
        let rule = rule.decode();
        let optimizer =
            Optimizer { rule, rate, weight_decay, maximize, moment_format, average_decay };
        optimizer.check().map(|()| optimizer)
    }
}
