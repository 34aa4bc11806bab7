#!/bin/sh
# The smollm2 recipe with the stock tools on PATH, without text sampling, reordering, a manifest or verification.
# Arguments: DIRECTORY CONVERTER MODEL CALIBRATION HELD_OUT THREADS
set -eu
cd "$1"
converter=$2 model=$3 calibration=$4 held_out=$5 threads=$6

$converter "$model" --outtype bf16 --outfile BF16.gguf
llama-quantize BF16.gguf Q8_0.gguf Q8_0 "$threads"
llama-quantize BF16.gguf Q4_K_M.gguf Q4_K_M "$threads"
llama-imatrix --model Q8_0.gguf --file "$calibration" --output imatrix.gguf --ctx-size 512 --chunks 8 \
    --no-ppl --process-output --threads "$threads"
llama-quantize --imatrix imatrix.gguf --tensor-type ffn_down=iq3_s --tensor-type 'attn_|ffn_gate|ffn_up=iq4_nl' \
    --token-embedding-type iq4_nl BF16.gguf IQ4_NL.gguf IQ4_NL "$threads"

# llama-perplexity scores the second half of each chunk, so two chunks give 510 positions.
score="llama-perplexity --ctx-size 512 --chunks 2 --kl-divergence-base logits --threads $threads"
$score --model BF16.gguf --file "$held_out"
for quant in Q8_0 Q4_K_M IQ4_NL; do
    $score --model $quant.gguf --kl-divergence
done
sha256sum ./*.gguf
