"use strict";
const DEGREES_PER_PIXEL = 0.8;
const DEGREES_BY_KEY = { ArrowLeft: 20, ArrowRight: -20 };

const getElement = (id) => document.getElementById(id);
const wrapDegrees = (degrees) => ((degrees % 360) + 360) % 360;
const computeAngularDistance = (a, b) => Math.abs(wrapDegrees(a - b + 180) - 180);

// Shows the frame of the current spin that is nearest to an azimuth, which dragging and the arrow keys change.
function initializeSpinViewer(viewer) {
  const spins = [...viewer.querySelectorAll(".spin")];
  let spinIndex = 0;
  let azimuth = 40;
  const rotateObject = (degrees) => {
    azimuth = wrapDegrees(azimuth + degrees);
    const getDistance = (frame) => computeAngularDistance(frame.dataset.azimuth, azimuth);
    const nearest = [...spins[spinIndex].children].reduce((a, b) => (getDistance(b) < getDistance(a) ? b : a));
    for (const frame of viewer.querySelectorAll("img")) frame.hidden = frame !== nearest;
    getElement("frame-azimuth").value = `${Math.round(nearest.dataset.azimuth)}°`;
  };
  let previousX = 0;
  viewer.onpointerdown = (event) => {
    viewer.setPointerCapture(event.pointerId);
    previousX = event.clientX;
  };
  viewer.onpointermove = (event) => {
    if (!viewer.hasPointerCapture(event.pointerId)) return;
    rotateObject((previousX - event.clientX) * DEGREES_PER_PIXEL); // the near side follows the pointer
    previousX = event.clientX;
  };
  viewer.onkeydown = (event) => rotateObject(DEGREES_BY_KEY[event.key] ?? 0);
  getElement("next-spin").onclick = () => {
    spinIndex = (spinIndex + 1) % spins.length;
    rotateObject(0);
  };
  rotateObject(0);
}

// Filters the sampled images by the three sliders. A click on the coverage plot sets the azimuth slider.
function initializeImageBrowser(browser) {
  const sliders = ["azimuth", "min-confidence", "max-confidence"].map(getElement);
  const [azimuth, minConfidence, maxConfidence] = sliders;
  const applyFilters = () => {
    for (const slider of sliders) slider.nextElementSibling.value = slider.value;
    for (const figure of browser.children) {
      const confidence = Number(figure.dataset.confidence);
      const isInBin = computeAngularDistance(figure.dataset.azimuth, azimuth.value) <= azimuth.step / 2;
      figure.hidden = !isInBin || confidence < minConfidence.value || confidence > maxConfidence.value;
    }
  };
  for (const slider of sliders) slider.oninput = applyFilters;
  for (const wedge of document.querySelectorAll("#coverage g")) {
    wedge.onclick = () => {
      azimuth.value = wedge.dataset.azimuth;
      applyFilters();
    };
  }
  applyFilters();
}

if (getElement("viewer")) initializeSpinViewer(getElement("viewer"));
if (getElement("browser")) initializeImageBrowser(getElement("browser"));
