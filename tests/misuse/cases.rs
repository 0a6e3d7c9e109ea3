//! Programs that must not compile. Each faulty line names the error that it has to get, and no other line has one.

use ferrokern::*;

type Matrix<T = f16> = Tensor<T, 2>;

pub mod aliased_outputs {
    use super::*;

    pub fn the_output_is_an_input(stream: &Stream, mut x: Matrix, weight: Matrix) -> Result<()> {
        Linear::new(&x, &weight).launch(stream, &mut x) // E0502
    }

    pub fn the_output_overlaps_an_input(stream: &Stream, mut x: Matrix) -> Result<()> {
        let top = x.view().slice(0, ..2)?;
        Softmax::new(top).launch(stream, x.view_mut().slice(0, 1..3)?) // E0502
    }

    pub fn the_input_is_a_view_of_the_output(stream: &Stream, mut output: ViewMut<f16, 2>) -> Result<()> {
        Transpose::new(output.as_view()).launch(stream, &mut output) // E0502
    }

    pub fn two_outputs_are_one(
        stream: &Stream,
        x: Matrix,
        gain: Tensor<f16, 1>,
        mut y: Matrix,
    ) -> Result<()> {
        RmsNorm::new(&x, &gain).sum(&mut y).launch(stream, &mut y) // E0499
    }

    pub fn a_second_output_is_an_input(mut x: Tensor<f32, 1>) {
        let _ = Quantize::dynamic(&x, &mut x); // E0502
    }

    pub fn the_output_is_shared(stream: &Stream, x: Matrix, y: Matrix) -> Result<()> {
        Softmax::new(&x).launch(stream, &y) // E0277
    }

    pub fn the_output_repeats_an_element(output: ViewMut<f16, 1>) {
        let _ = output.broadcast([2, 8]); // E0599
    }

    pub fn the_whole_is_read_beside_its_parts(stream: &Stream, mut x: Matrix) -> Result<()> {
        let (top, _) = x.view_mut().split_at_mut(0, 1)?;
        Softmax::new(x.view().slice(0, ..1)?).launch(stream, top) // E0502
    }

    pub fn a_mutable_view_is_copied(output: ViewMut<f16, 1>) {
        let _ = [output, output]; // E0382
    }
}

pub mod mixed_types {
    use super::*;

    pub fn of_two_inputs(x: Matrix, weight: Matrix<bf16>) {
        let _ = Linear::<f16, 2>::new(&x, &weight); // E0277
    }

    pub fn of_a_bias(x: Matrix, bias: Tensor<f32, 1>) {
        let _ = BiasActivation::new(&x).bias(&bias); // E0277
    }

    pub fn of_the_output(stream: &Stream, x: Matrix, mut y: Matrix<f32>) -> Result<()> {
        Linear::new(&x, &x).launch(stream, &mut y) // E0277
    }

    pub fn of_codes(x: Matrix<i8>, weight: Matrix<e4m3>, scales: Tensor<f32, 1>) {
        let _ = QuantizedLinear::<_, f16, 2>::new(&x, &scales, &weight, &scales); // E0277
    }

    pub fn of_a_packed_weight(x: Matrix, weight: QuantizedWeight<bf16>) {
        let _ = WeightOnlyLinear::new(&x, &weight); // E0308
    }

    pub fn of_host_data(stream: &Stream, mut x: Matrix) -> Result<()> {
        stream.write(&mut x, &[1.0f32]) // E0308
    }
}

pub mod views_that_outlive_their_tensors {
    use super::*;

    pub fn returned(stream: &Stream) -> View<'_, f16, 1> {
        let x = stream.zeros([8]).unwrap();
        x.view() // E0515
    }

    pub fn kept_past_a_drop(stream: &Stream, x: Matrix) -> Result<Vec<f16>> {
        let view = x.view();
        drop(x); // E0505
        stream.download(view)
    }

    pub fn kept_in_an_op(stream: &Stream, mut y: Matrix) -> Result<()> {
        let op = {
            let x = stream.zeros([2, 8])?;
            Softmax::new(&x) // E0597
        };
        op.launch(stream, &mut y)
    }

    pub fn sent_to_a_thread(x: Matrix) {
        let view = x.view(); // E0597
        std::thread::spawn(move || view.shape());
    }

    pub fn host_memory_read_under_a_copy(stream: &Stream, x: Matrix, mut host: Pinned<f16>) -> Result<f16> {
        let elements = host.as_slice()?;
        stream.download_async(&x, &mut host)?; // E0502
        Ok(elements[0])
    }
}

pub mod another_librarys_memory {
    use cudarc::driver::CudaSlice;

    use super::*;

    pub fn used_while_it_is_an_output(stream: &Stream, mut slice: CudaSlice<f32>) -> Result<()> {
        let _output = stream.borrow_cudarc_mut(slice.as_view_mut(), [4])?;
        let _copy = slice.clone(); // E0502
        Ok(())
    }

    pub fn freed_while_it_is_an_input(stream: &Stream, slice: CudaSlice<f32>) -> Result<()> {
        let _input = stream.borrow_cudarc(slice.as_view(), [4])?;
        drop(slice); // E0505
        Ok(())
    }
}
