//! The optimizer state of one tensor, as the library keeps it for steps in place.

use super::column::Role;
use super::format::WeightFormat;
use super::optimizer::Optimizer;
use super::packed::Packing;
use super::param::{Buffers, Magnitude, Param, StepCount, describe};
use crate::error::{Error, Result, require, require_len};
use crate::simd::Buffer;

#[derive(Debug)]
pub(crate) struct TensorState {
    pub(crate) packing: Packing,
    pub(crate) columns: Buffer,
    count: StepCount,
}

impl TensorState {
    /// Before the first step. `optimizer` has been checked.
    pub(crate) fn new(optimizer: Optimizer, len: usize, weights: WeightFormat) -> Result<Self> {
        let packing = Packing { optimizer, len, weights };
        // Reading zeros to learn that they are small would touch each page twice.
        let mut columns = packing.columns().map(|(column, _)| column);
        let zero = columns.all(|it| it.first_bits() == 0 || !matches!(it.role, Role::Moment(_)));
        let moments = if zero { Magnitude::Ordinary } else { Magnitude::Unknown };
        Ok(Self { packing, columns: packing.allocate()?, count: StepCount { steps: 0, moments } })
    }

    /// With columns from a file. `extreme` is what [`is_extreme`](Self::is_extreme) said.
    pub(crate) fn loaded(packing: Packing, columns: Buffer, steps: u64, extreme: bool) -> Self {
        let moments = if extreme { Magnitude::Extreme } else { Magnitude::Unknown };
        Self { packing, columns, count: StepCount { steps, moments } }
    }

    #[inline]
    pub(crate) fn steps(&self) -> u64 {
        self.count.steps
    }

    pub(super) fn set_steps(&mut self, steps: u64) {
        self.count.steps = steps;
    }

    /// Whether every guarded step has a dry run from now on.
    pub(crate) fn is_extreme(&self) -> bool {
        self.count.moments == Magnitude::Extreme
    }

    #[inline(always)]
    pub(super) fn param<'a>(
        &'a mut self,
        label: &'a str,
        buffers: Buffers<'a>,
    ) -> Result<Param<'a>> {
        let Packing { ref optimizer, len, weights } = self.packing;
        let columns = self.packing.split_mut(&mut self.columns).map(|(_, bytes)| bytes);
        Param::with_len(label, buffers, (len, weights), optimizer, columns, &mut self.count)
    }

    /// The columns that `optimizer` would have, if they are not the present ones.
    pub(super) fn converted(&self, optimizer: Optimizer, name: &str) -> Result<Option<Buffer>> {
        self.packing.optimizer.require_family(&optimizer, name)?;
        let packing = Packing { optimizer, ..self.packing };
        if packing.matches(&self.packing) {
            return Ok(None);
        }
        let mut columns = packing.allocate()?;
        packing.convert(&mut columns, &self.packing, &self.columns);
        Ok(Some(columns))
    }

    /// `columns` is what [`converted`](Self::converted) gave for `optimizer`.
    pub(super) fn set_optimizer(&mut self, optimizer: Optimizer, columns: Option<Buffer>) {
        self.packing.optimizer = optimizer;
        if let Some(columns) = columns {
            self.columns = columns;
        }
    }

    /// A copy of each moment, as `f32`.
    pub(super) fn moments(&self) -> Result<Vec<Vec<f32>>> {
        let Packing { optimizer, len, .. } = self.packing;
        let decode = |moment| {
            let mut values = bytemuck::try_zeroed_vec(len)
                .map_err(|()| Error::OutOfMemory { bytes: len.saturating_mul(size_of::<f32>()) })?;
            self.packing.read(&self.columns, moment, 0, &mut values);
            Ok(values)
        };
        (0..optimizer.moments()).map(decode).collect()
    }

    pub(super) fn set_moments(&mut self, label: &str, moments: &[&[f32]]) -> Result<()> {
        let kinds = self.packing.optimizer.moment_kinds();
        let expected = "as many as the rule keeps";
        require(moments.len() == kinds.len(), "the count of moments", moments.len(), expected)?;
        for ((values, kind), (column, _)) in moments.iter().zip(kinds).zip(self.packing.columns()) {
            let what = || describe(&format!("moment {:?}", column.name()), label);
            require_len(values.len(), self.packing.len, what)?;
            if !crate::simd::all_finite(values) {
                return Err(Error::NonFinite { what: what() });
            }
            if let Some(negative) = values.iter().find(|&&value| kind.is_square && value < 0.0) {
                let value = format_args!("{negative} in {}", what());
                return Err(Error::setting("a mean or sum of squares", value, "at least 0"));
            }
        }
        for (moment, values) in moments.iter().enumerate() {
            self.packing.write(&mut self.columns, moment, 0, values);
        }
        if self.count.moments == Magnitude::Ordinary {
            self.count.moments = Magnitude::Unknown;
        }
        Ok(())
    }

    /// None until a step has been taken with an average.
    pub(super) fn averaged_weights(&self) -> Option<&[f32]> {
        let average = self.packing.floats(&self.columns, Role::Average);
        average.filter(|values| !values.iter().all(|it| it.is_nan()) || values.is_empty())
    }
}
