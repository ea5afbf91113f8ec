# Usage: Rscript fit.R PACKAGE PARAMETERS FOLDER
# Reads FOLDER/*.txt, one row a curve. Writes FOLDER/solutions.txt, and prints the CPU seconds of the fits alone.
arguments <- commandArgs(trailingOnly = TRUE)
package <- arguments[1]
parameters <- as.integer(arguments[2])
folder <- arguments[3]
suppressMessages(library(package, character.only = TRUE))

rows <- function(name) as.matrix(read.table(file.path(folder, paste0(name, ".txt")), na.strings = "nan"))
doses <- rows("dose")
responses <- rows("response")
lower <- rows("lower")
upper <- rows("upper")

# drc finds its own starting values.
with_drc <- function(dose, response, curve) {
  model <- switch(parameters - 2, LL.3(), LL.4(), LL.5())
  found <- c(b = NA, c = 0, d = NA, e = NA, f = 1)
  found[model$names] <- coef(drm(response ~ dose, fct = model))
  c(found["d"], found["c"], log(found["e"]), found["b"], found["f"])
}

with_deoptim <- function(dose, response, curve) {
  log_dose <- log(dose)
  rss <- function(p) sum((response - p[2] - (p[1] - p[2]) / (1 + exp(p[4] * (log_dose - p[3]))))^2)
  found <- DEoptim(rss, lower[curve, 1:4], upper[curve, 1:4], DEoptim.control(trace = FALSE))
  c(found$optim$bestmem, 1)
}

solve_curve <- function(curve) {
  measured <- !is.na(responses[curve, ])
  solver <- list(drc = with_drc, DEoptim = with_deoptim)[[package]]
  tryCatch(solver(doses[curve, measured], responses[curve, measured], curve), error = function(error) rep(NA, 5))
}

set.seed(0)
invisible(solve_curve(1))  # R compiles functions on first use
used <- system.time(solutions <- vapply(seq_len(nrow(doses)), solve_curve, numeric(5)), gcFirst = FALSE)
write.table(t(solutions), file.path(folder, "solutions.txt"), row.names = FALSE, col.names = FALSE, na = "nan")
cat("\n", used[["user.self"]] + used[["sys.self"]], "\n")
